"""Multiplying Tiles, on the tensor cores or without."""

import itertools
from typing import Any

from llvmlite import ir
from numba.cuda.extending import intrinsic

from nkern.cuda.params.hardware import AMPERE, PAIRS
from nkern.cuda.primitives import formats, ptx
from nkern.cuda.primitives.tile import TileType
from nkern.jit.lowering import Typed
from nkern.jit.values import Value

Vectors = list[list[Value]]

_PAIRED = {name: dtype for dtype, name in PAIRS.items()}


@intrinsic
def blank(typing: Any, shape: Any) -> Typed:
    """Zeros, for a Tag of their dtype, `vectors` and `vec`."""
    tile = TileType(*shape.value)
    return tile(shape), lambda *_: ir.Constant(tile.array, None)


@intrinsic
def mma(typing: Any, sums: TileType, a: TileType, b: TileType) -> Typed:
    """Add the product of each vector of `a` with each vector of `b` to `sums`, whose vectors go by those of `a` first.

    If `b` holds pairs, the whole warp multiplies on the tensor cores, and `a` is rounded to pairs if need be. Four
    neighbouring threads then share K of a row, so that a vector stands for eight rows. A sum has two elements, for
    rows `2 * (thread % 4)` and the next of `b`.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        totals, left, right = (kind.unpack_vectors(builder, value) for kind, value in zip(signature.args, values))
        if b.dtype in _PAIRED:
            left = (
                left if a.dtype == b.dtype else [formats.encoded(vector, _PAIRED[b.dtype], AMPERE) for vector in left]
            )
            _mma_sync(totals, left, right, formats.NAMES[_PAIRED[b.dtype]])
        else:
            _fma(totals, left, right)
        return sums.pack([number for vector in totals for number in vector])

    return sums(sums, a, b), emit


def _fma(totals: Vectors, a: Vectors, b: Vectors) -> None:
    for element in range(len(a[0])):
        for total, (left, right) in zip(totals, itertools.product(a, b)):
            total[0] = left[element] * right[element] + total[0]


def _mma_sync(totals: Vectors, a: Vectors, b: Vectors, name: str) -> None:
    """The instruction fixes which k a thread holds, but any will do so long as both operands agree."""
    operands = f"{ptx.registers(0, 4)}, {ptx.registers(4, 4)}, {ptx.registers(8, 2)}, {ptx.registers(0, 4)}"
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};"
    for element, row, column in itertools.product(range(0, len(a[0]), 2), range(0, len(a), 2), range(len(b))):
        words = [a[row + half][element + later] for later in (0, 1) for half in (0, 1)] + b[column][
            element : element + 2
        ]
        upper, lower = row * len(b) + column, (row + 1) * len(b) + column
        found = ptx.effect(words[0].builder, text, *words, updated=totals[upper] + totals[lower])
        totals[upper], totals[lower] = found[:2], found[2:]
