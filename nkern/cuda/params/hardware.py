"""Facts of NVIDIA's GPUs."""

from nkern.core.dtypes import BFLOAT16, FLOAT16

PAIRS = {FLOAT16: "float16x2", BFLOAT16: "bfloat16x2"}
"""As an AccessSpec's arithmetic, these load two elements to a word, as the tensor cores take them."""

MAPS_PARAMETER = "nkern_maps"
"""A kernel that uses TMA has its tensor maps before its words."""
MAP_BYTES, MAP_ALIGNMENT = 128, 128

AMPERE, HOPPER = 80, 90
"""Compute capabilities. The first brought bfloat16; the second clusters and TMA."""

WARP = 32
REGISTERS = 1 << 16
"""Of a multiprocessor."""
HOPPER_SHARED_BYTES = 227 << 10
"""The most for one block."""
PORTABLE_CLUSTER = 8
"""The most blocks in a cluster that every GPU with clusters allows."""
VECTOR_BYTES = 16
"""The widest load."""
SECTOR_BYTES = 32
MBARRIER_BYTES = 8


def has_pdl(capability: int) -> bool:
    """Programmatic dependent launch: a kernel starts before the stream's earlier ones end, and so must wait itself."""
    return capability >= HOPPER
