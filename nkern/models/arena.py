"""Host memory for weights, which lie side by side so that they get huge pages.

NumPy asks for those only for large arrays. A step reads every weight, and on small pages takes up to a third longer.
"""

import math

import numpy as np

import nkern as nk
from nkern.core.dtypes import DType
from nkern.core.strides import Shape, ceil_div

_BLOCK_BYTES, _LARGE_BYTES, _ALIGNMENT = 64 << 20, 8 << 20, 64


class Arena:
    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def empty(self, shape: Shape, dtype: DType) -> nk.Array:
        if (nbytes := math.prod(shape) * dtype.itemsize) >= _LARGE_BYTES:
            return nk.empty(shape, dtype=dtype)
        if nbytes > len(self._rest):
            self._rest = np.asarray(nk.empty(_BLOCK_BYTES, dtype="uint8"))
        taken, self._rest = self._rest[:nbytes], self._rest[ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT :]
        return nk.asarray(taken.view(dtype).reshape(shape))

    def holding(self, part: nk.Array | np.ndarray) -> nk.Array:
        """`part`, or a copy of it if it is small. Either is aligned as kernels expect."""
        host = np.asarray(part)
        if host.nbytes >= _LARGE_BYTES and host.ctypes.data % _ALIGNMENT == 0:
            return nk.asarray(part)
        np.copyto(np.asarray(found := self.empty(host.shape, host.dtype)), host)
        return found
