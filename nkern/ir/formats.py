"""How weights are stored. A format is a descriptor here, and a decoder of its name in each target's kernels/dequant."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple, Self

from nkern.core.dtypes import FLOAT32, UINT8, DType
from nkern.core.strides import Shape, ceil_div
from nkern.ir.operand import Operand

NF4_LEVELS = (
    *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
)
NF4_BORDERS = tuple((low + high) / 2 for low, high in pairwise(NF4_LEVELS))
"""A number's level is how many of these it exceeds."""


class Part(NamedTuple):
    """One of the arrays of an (N, K) matrix."""

    name: str
    dtype: DType
    per: Literal["weight", "block", "row", "column"]
    """What it has an entry for."""


@dataclass(frozen=True)
class Format:
    name: str
    parts: tuple[Part, ...]
    """The codes come first."""
    codes_per_byte: int = 1
    levels: tuple[float, ...] = ()
    """What the codes stand for, if they are looked up."""

    @property
    def has_blocks(self) -> bool:
        return any(part.per == "block" for part in self.parts)

    def cover(self, part: Part, block_size: int) -> int:
        """How many weights of a row share an element of `part`."""
        return {"weight": self.codes_per_byte, "block": block_size}.get(part.per, 1)

    def shapes(self, rows: int, columns: int, block_size: int) -> dict[Part, Shape]:
        def shape(part: Part) -> Shape:
            width = ceil_div(columns, self.cover(part, block_size))
            return {"row": (rows,), "column": (columns,)}.get(part.per, (rows, width))

        return {part: shape(part) for part in self.parts}


DENSE = Format("dense", (Part("values", FLOAT32, "weight"),))
"""Unlike the others' parts, which are contiguous, this is (batches, heads, N, K) with any strides and any dtype."""

INT8 = Format(
    "int8",
    (
        Part("codes", UINT8, "weight"),
        *(Part(name, FLOAT32, "column") for name in ("mx", "rx")),
        *(Part(name, FLOAT32, "row") for name in ("my", "ry")),
    ),
)
"""codes / 255 * ry * rx + my + mx"""

NF4 = Format("nf4", (Part("codes", UINT8, "weight"), Part("absmax", FLOAT32, "block")), 2, NF4_LEVELS)
"""levels[codes] * absmax, with even columns in the low four bits."""


@dataclass(frozen=True)
class Weight:
    """An (N, K) matrix as it is stored."""

    format: Format
    shape: tuple[int, int]
    parts: dict[Part, Operand]
    block_size: int = 1

    @classmethod
    def dense(cls, values: Operand) -> Self:
        return cls(DENSE, (values.shape[-2], values.shape[-1]), {DENSE.parts[0]: values})

    @property
    def codes(self) -> Operand:
        """The bulk of the matrix."""
        return self.parts[self.format.parts[0]]

    @property
    def values(self) -> Operand | None:
        """The same, if it is dense."""
        return self.codes if self.format is DENSE else None

    @property
    def bits(self) -> int:
        """Of each code."""
        return 8 * self.codes.dtype.itemsize // self.format.codes_per_byte

    def per(self, kind: str) -> list[Operand]:
        return [operand for part, operand in self.parts.items() if part.per == kind]

    def band(self, start: int, stop: int) -> Self:
        """These rows of the matrix."""
        axis = 2 if self.values else 0
        parts = {part: x if part.per == "column" else x.sliced(axis, start, stop) for part, x in self.parts.items()}
        return replace(self, shape=(stop - start, self.shape[1]), parts=parts)
