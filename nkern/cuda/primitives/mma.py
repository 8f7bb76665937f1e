"""Multiplying Tiles, on the tensor cores or without. `nkern.cuda.params.mma` describes an accumulator."""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cuda.extending import intrinsic

from nkern.cuda.params.hardware import AMPERE, PAIRS
from nkern.cuda.params.mma import MMA_K, QUAD
from nkern.cuda.primitives import formats, ptx
from nkern.cuda.primitives.memory import Access, emit_load, spec_of, tile_of
from nkern.cuda.primitives.tile import TileType
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, I32, Value

Vectors = list[list[Value]]

_TF32_BITS = -1 << 13
_PAIRED = {name: dtype for dtype, name in PAIRS.items()}


@intrinsic
def blank(typing: Any, shape: Any) -> Typed:
    """Zeros, for a Tag of their dtype, `vectors` and `vec`."""
    tile = TileType(*shape.value)
    return tile(shape), lambda *_: ir.Constant(tile.array, None)


@intrinsic
def mma(typing: Any, sums: TileType, a: TileType, b: TileType) -> Typed:
    """Add the product of each vector of `a` with each vector of `b` to `sums`, whose numbers go by those of `a` first.

    If `b` holds pairs, the whole warp multiplies on the tensor cores, and `a` is rounded to pairs if need be. Four
    neighbouring threads then share K of a row, so that a vector stands for eight rows. A sum has two elements, for
    rows `2 * (thread % 4)` and the next of `b`. With as many vectors as `a`, `sums` is an accumulator.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        each = TileType(sums.dtype, a.vectors * b.vectors, 2 if b.dtype in _PAIRED else 1)
        totals, left, right = (kind.unpack_vectors(builder, value) for kind, value in zip((each, a, b), values))
        if b.dtype in _PAIRED:
            if a.dtype != b.dtype:
                left = [formats.encoded(vector, _PAIRED[b.dtype], AMPERE) for vector in left]
            _mma_sync(totals, left, right, formats.NAMES[_PAIRED[b.dtype]], MMA_K)
        else:
            _fma(totals, left, right)
        return sums.pack([number for vector in totals for number in vector])

    return sums(sums, a, b), emit


@intrinsic
def mma_3xtf32(typing: Any, sums: TileType, a: TileType, b: TileType) -> Typed:
    """`mma` on the tensor cores for float32 operands, to nearly their own precision.

    The instruction reads 11 bits of a number. So each is split into those and the rest, and a product into three.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        each = TileType(sums.dtype, a.vectors * b.vectors, 2)
        totals, left, right = (kind.unpack_vectors(builder, value) for kind, value in zip((each, a, b), values))
        if a.vectors % 2:  # It takes two at a time.
            totals, left = totals + totals[-b.vectors :], left + left[-1:]
        (left_high, left_low), (right_high, right_low) = _split(left), _split(right)
        for operands in (left_low, right_high), (left_high, right_low), (left_high, right_high):
            _mma_sync(totals, *operands, "tf32", MMA_K // 2)
        return sums.pack([number for vector in totals[: each.vectors] for number in vector])

    return sums(sums, a, b), emit


def _split(vectors: Vectors) -> tuple[Vectors, Vectors]:
    high = [[number.bits_as(I32) & _TF32_BITS for number in vector] for vector in vectors]
    return high, [[(x - y.bits_as(F32)).bits_as(I32) for x, y in zip(*pair)] for pair in zip(vectors, high)]


def _fma(totals: Vectors, a: Vectors, b: Vectors) -> None:
    for element in range(len(a[0])):
        for total, (left, right) in zip(totals, itertools.product(a, b)):
            total[0] = left[element] * right[element] + total[0]


def _mma_sync(totals: Vectors, a: Vectors, b: Vectors, name: str, depth: int) -> None:
    """The instruction fixes which k a thread holds, but any will do so long as both operands agree."""
    operands = f"{ptx.registers(0, 4)}, {ptx.registers(4, 4)}, {ptx.registers(8, 2)}, {ptx.registers(0, 4)}"
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32 {operands};"
    for element, row, column in itertools.product(range(0, len(a[0]), 2), range(0, len(a), 2), range(len(b))):
        words = [a[row + half][element + later] for later in (0, 1) for half in (0, 1)]
        words += b[column][element : element + 2]
        upper, lower = row * len(b) + column, (row + 1) * len(b) + column
        found = ptx.effect(words[0].builder, text, *words, updated=totals[upper] + totals[lower])
        totals[upper], totals[lower] = found[:2], found[2:]


@intrinsic
def load_operand(typing: Any, cursor: Any, role: Any) -> Typed:
    """An operand of `mma`, from shared memory: by `load` if it has no `role`, and otherwise by `ldmatrix`.

    For each vector of `cursor` the warp then loads 16 by 16 elements, and each eight threads point to the rows of one
    quarter. `role` is a Tag: for "a" the quarters go along K last, and for "b" first. "b.T" is like "b", but with a row
    in memory for each k.
    """
    if role == types.none:
        return tile_of(cursor)(cursor, role), emit_load
    tile = TileType(spec_of(cursor).arithmetic, 2 * tile_of(cursor).vectors, 2)
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * (role.value == 'b.T')}.shared.b16 {ptx.registers(0, 4)}, [$4];"
    order = (0, 2, 1, 3) if role.value == "a" else range(4)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unset = [Value(builder, ir.Constant(I32, ir.Undefined))] * 4
        addresses = Access(builder, cursor, values[0]).addresses
        loaded = [ptx.effect(builder, text, address, updated=unset) for address in addresses]
        return tile.pack([words[quarter] for words in loaded for quarter in order])

    return tile(cursor, role), emit


@intrinsic
def paired(typing: Any, sums: TileType, kind: Any) -> Typed:
    """An accumulator, rounded to be the left operand of a product. `kind` is a Tag of what has its `dtype`."""
    dtype = np.dtype(kind.value.dtype)
    tile = TileType(PAIRS[dtype], sums.vectors, sums.vec // 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return tile.pack(formats.encoded(sums.unpack(builder, values[0]), dtype, AMPERE))

    return tile(sums, kind), emit


@intrinsic
def unpaired(typing: Any, pairs: TileType) -> Typed:
    tile = TileType("float32", pairs.vectors, 2 * pairs.vec)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return tile.pack(formats.decoded(pairs.unpack(builder, values[0]), _PAIRED[pairs.dtype]))

    return tile(pairs), emit


@intrinsic
def store_accumulator(typing: Any, cursor: Any, sums: TileType) -> Typed:
    """Round and write an accumulator, row after row. The whole warp must call it.

    For vectors of eight, each quad first trades its pairs so that a thread holds eight neighbours of every 32 columns.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, cursor, values[0])
        numbers = access.tile.unpack_vectors(builder, values[1])
        vectors = [formats.encoded(vector, access.dtype, access.spec.capability) for vector in numbers]
        access.write([_traded(words) if access.spec.vec == 2 * QUAD else words for words in vectors])
        return context.get_dummy_value()

    return types.none(cursor, sums), emit


def _traded(words: list[Value]) -> list[Value]:
    """Transposes four words among the four threads of a quad."""
    lane, words = ptx.lane(words[0].builder), list(words)
    for distance, pairs in (1, [(0, 1), (2, 3)]), (2, [(0, 2), (1, 3)]):
        is_upper = (lane & distance) > 0
        for low, high in pairs:
            text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
            theirs = ptx.convergent(text, I32, is_upper.choose(words[low], words[high]))
            words[low], words[high] = is_upper.choose(theirs, words[low]), is_upper.choose(words[high], theirs)
    return words
