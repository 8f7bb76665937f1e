"""Fused neural-network kernels for the CPU, CUDA and WebGPU. The names in `__all__` are the public interface."""

# ruff: noqa: F403

from nkern.arrays.array import Array
from nkern.arrays.creation import empty, zeros
from nkern.arrays.transfer import asarray, device_of, to_numpy
from nkern.core.registry import devices, synchronize
from nkern.dispatch.graph import capture
from nkern.dispatch.profiler import profile
from nkern.errors import DeviceError, DTypeError, NkernError, ShapeError
from nkern.matrices import BlockMatrix, Int8Matrix, NF4Matrix
from nkern.ops.activation import *
from nkern.ops.attention import *
from nkern.ops.elementwise import *
from nkern.ops.fuse import *
from nkern.ops.gate import *
from nkern.ops.gguf_files import *
from nkern.ops.loss import *
from nkern.ops.matmul import *
from nkern.ops.matrix_files import *
from nkern.ops.movement import *
from nkern.ops.norm import *
from nkern.ops.quantize import *
from nkern.ops.recurrence import *
from nkern.ops.reduction import *
from nkern.ops.rope import *
from nkern.ops.rope_tables import *
from nkern.ops.sample import *
from nkern.ops.softmax import *
from nkern.sequences import Sequences

__version__ = "0.1.0"

__all__ = [
    "Array",
    "BlockMatrix",
    "DTypeError",
    "DeviceError",
    "Int8Matrix",
    "NF4Matrix",
    "NkernError",
    "Sequences",
    "ShapeError",
    "asarray",
    "capture",
    "device_of",
    "devices",
    "empty",
    "profile",
    "synchronize",
    "to_numpy",
    "zeros",
]
__all__ += [name for name, value in globals().items() if getattr(value, "__module__", "").startswith("nkern.ops.")]
