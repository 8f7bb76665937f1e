"""How weights are stored."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

from nkern.ir.operand import Operand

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
