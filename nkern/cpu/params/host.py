"""What the processor that Numba compiles for can do."""

import platform

from nkern.cpu import compat

IDENTITY = compat.processor()
"""The target triple, the processor's name and its features, after any NUMBA_CPU_* settings."""

_features = set(IDENTITY[2].split(","))

HAS_MASKS = {"+avx512bw", "+avx512vl"} <= _features
"""Whether a load or store of any element size can be masked."""

MASKS_FROM = 1 if HAS_MASKS else 4 if "+avx2" in _features else 16
"""The bytes of the smallest element whose loads can be masked."""

CONVERTS_HALVES = "+f16c" in _features or platform.machine().lower() in ("arm64", "aarch64")
"""Elsewhere LLVM calls a helper that Numba does not link, and the process crashes."""

SHUFFLES_BYTES = "+avx2" in _features
"""Whether one instruction can look up 32 bytes in a table of 16."""

HAS_BFLOAT16 = HAS_MASKS and {"+avx512bf16", "+avx512dq"} <= _features

MULTIPLIES_PAIRS = HAS_BFLOAT16 and "+sse4a" in _features
"""Whether to use `vdpbf16ps`. It is only known to be as quick as a multiply-add on AMD's cores, which have SSE4a."""

REGISTER_BYTES = 64 if HAS_MASKS else 32 if "+avx" in _features else 16

VECTOR_BYTES = 256 if HAS_MASKS else 64
"""Several registers' worth, so that sums and polynomials run as independent chains: 4 of AVX-512's, or 2 of AVX2's."""

BYTES_AHEAD = 2048
"""What memory delivers to a core in the time that it takes to answer."""
