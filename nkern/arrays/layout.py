"""Everything about an array but its address."""

import math
from typing import NamedTuple, Self

from nkern import strides
from nkern.dtypes import DType
from nkern.strides import Shape
from nkern.targets import Device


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
