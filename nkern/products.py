"""What a target is asked to multiply, on operands that have no address yet."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

from nkern.dtypes import DType, arithmetic
from nkern.tasks import Operand

NF4_LEVELS = (
    *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
)
NF4_BORDERS = tuple((low + high) / 2 for low, high in pairwise(NF4_LEVELS))
"""A number's level is how many of these it exceeds."""

_BY_COLUMN = ("mx", "rx")


@dataclass(frozen=True)
class Weight:
    """An (N, K) matrix as it is stored. Each target has a decoder for each format.

    dense   values (batches, heads, N, K), with any strides
    int8    codes (N, K); mx, rx (K,); my, ry (N,):  codes / 255 * ry * rx + my + mx
    nf4     codes (N, ceil(K / 2)), even columns in the low four bits; absmax (N, ceil(K / block_size))

    The parts of a quantised matrix are contiguous: uint8 codes, and float32 otherwise.
    """

    format: Literal["dense", "int8", "nf4"]
    shape: tuple[int, int]
    parts: dict[str, Operand]
    block_size: int = 1

    @classmethod
    def dense(cls, values: Operand) -> Self:
        return cls("dense", (values.shape[-2], values.shape[-1]), {"values": values})

    def band(self, start: int, stop: int) -> Self:
        """These rows of the matrix."""
        axis = 2 if self.format == "dense" else 0
        parts = {
            name: part if name in _BY_COLUMN else part.sliced(axis, start, stop) for name, part in self.parts.items()
        }
        return replace(self, shape=(stop - start, self.shape[1]), parts=parts)


@dataclass(frozen=True)
class Product:
    """`y = activation(x @ weight.T + bias) + residual`, for each of (batches, heads) matrices.

    Nothing is empty, and any strides may come, 0 among them. With a bias or a quantised weight there is one matrix.
    `y` shares no memory with an input, except that it may be the very same view as `residual`.
    """

    x: Operand
    """(batches, heads, M, K)"""
    weight: Weight
    y: Operand
    """(batches, heads, M, N), as are the next two. The bias is broadcast to that shape."""
    bias: Operand | None = None
    residual: Operand | None = None
    activation: str | None = None

    @property
    def count(self) -> int:
        """How many matrices there are."""
        return self.y.shape[0] * self.y.shape[1]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.x.shape[2], *self.weight.shape

    @property
    def arithmetic(self) -> DType:
        return arithmetic(self.x.dtype)

    def band(self, start: int, stop: int) -> Self:
        """The product that gives these columns of `y`."""
        bias, residual = (operand and operand.sliced(3, start, stop) for operand in (self.bias, self.residual))
        y = self.y.sliced(3, start, stop)
        return replace(self, weight=self.weight.band(start, stop), y=y, bias=bias, residual=residual)
