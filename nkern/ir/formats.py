"""How weights are stored. A format is a descriptor here, which steers a decoder in each target's kernels/dequant.

All the formats with blocks are one scheme, whose planes are contiguous and in the order of k:

    weight[n, k] = value * scale + offset
    value  = levels[code], or code - zero
    scale  = (scales[n, k // block_size] - scale_zero) * super_scales[n, k // 256]
    offset = offsets[n, k // block_size] * super_offsets[n, k // 256]

An offset that a format lacks is 0, and a super-block's factor 1. Codes of less than a byte fill it from its least
significant bit. Those of five or six bits have the low four in `codes`, and the rest in `high`.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, Self

from nkern.core.dtypes import FLOAT16, FLOAT32, UINT8, DType
from nkern.core.strides import Shape, ceil_div
from nkern.ir.operand import Operand

SUPER_BLOCK = 256

IQ4_LEVELS = (-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0)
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
    per: Literal["weight", "high bits", "block", "super-block", "row", "column"]
    """What it has an entry for."""

    @property
    def role(self) -> str:
        """Its name among `Planes`."""
        return "scales" if self.name == "absmax" else self.name


@dataclass(frozen=True)
class Format:
    name: str
    parts: tuple[Part, ...]
    """The codes come first."""
    codes_per_byte: int = 1
    levels: tuple[float, ...] = ()
    """What the codes stand for, if they are looked up."""
    zero: int = 0
    """The code that stands for 0, if they are not."""
    high_bits: int = 0
    block_size: int = 0
    """0 if each matrix has its own."""
    scale_zero: int = 0

    @property
    def has_blocks(self) -> bool:
        return any(part.per == "block" for part in self.parts)

    @property
    def grain(self) -> int:
        """What K is a multiple of."""
        return SUPER_BLOCK if any(part.per == "super-block" for part in self.parts) else self.block_size or 1

    def cover(self, part: Part, block_size: int) -> int:
        """How many weights of a row share an element of `part`."""
        if part.per == "high bits":
            return 8 // self.high_bits
        return {"weight": self.codes_per_byte, "block": block_size, "super-block": SUPER_BLOCK}.get(part.per, 1)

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

_CODES, _HIGH = Part("codes", UINT8, "weight"), Part("high", UINT8, "high bits")
_SCALES, _OFFSETS = (Part(name, FLOAT16, "block") for name in ("scales", "offsets"))
_K_SCALES = Part("scales", UINT8, "block"), Part("super_scales", FLOAT16, "super-block")
_K_OFFSETS = Part("offsets", UINT8, "block"), Part("super_offsets", FLOAT16, "super-block")

GGML = {
    form.name: form
    for form in (
        Format("q4_0", (_CODES, _SCALES), 2, zero=8, block_size=32),
        Format("q4_1", (_CODES, _SCALES, _OFFSETS), 2, block_size=32),
        Format("q5_0", (_CODES, _HIGH, _SCALES), 2, zero=16, high_bits=1, block_size=32),
        Format("q5_1", (_CODES, _HIGH, _SCALES, _OFFSETS), 2, high_bits=1, block_size=32),
        Format("q8_0", (_CODES, _SCALES), 1, zero=128, block_size=32),
        Format("iq4_nl", (_CODES, _SCALES), 2, IQ4_LEVELS, block_size=32),
        Format("q4_k", (_CODES, *_K_SCALES, *_K_OFFSETS), 2, block_size=32),
        Format("q5_k", (_CODES, _HIGH, *_K_SCALES, *_K_OFFSETS), 2, high_bits=1, block_size=32),
        Format("q6_k", (_CODES, _HIGH, *_K_SCALES), 2, zero=32, high_bits=2, block_size=16, scale_zero=128),
    )
}
QUANTIZED = {"int8": INT8, "nf4": NF4, **GGML}


class Planes(NamedTuple):
    """The parts of a matrix with blocks, by what they do."""

    codes: Operand
    scales: Operand
    high: Operand | None = None
    offsets: Operand | None = None
    super_scales: Operand | None = None
    super_offsets: Operand | None = None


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
        """Of each code, less any in `high`."""
        return 8 * self.codes.dtype.itemsize // self.format.codes_per_byte

    @property
    def planes(self) -> Planes:
        return Planes(**{part.role: x for part, x in self.parts.items()})

    def per(self, kind: str) -> list[Operand]:
        return [operand for part, operand in self.parts.items() if part.per == kind]
