"""Everything about an array but its address."""

import math
from typing import NamedTuple, Self

from nkern.core import strides
from nkern.core.device import Device
from nkern.core.dtypes import DType
from nkern.core.strides import Shape


class Layout(NamedTuple):
    device: Device
    dtype: DType
    shape: Shape
    strides: Shape
    """In bytes."""

    @classmethod
    def packed(cls, device: Device, dtype: DType, shape: Shape) -> Self:
        return cls(device, dtype, shape, strides.packed(shape, dtype.itemsize))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize
