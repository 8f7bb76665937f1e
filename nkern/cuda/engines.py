"""The primitives of a product: multiplying Tiles, on the tensor cores or without, and reading codes as numbers."""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda.extending import intrinsic

from nkern.cuda import formats, ptx
from nkern.cuda.memory import Access, tile_of
from nkern.cuda.records import AMPERE, PAIRS
from nkern.cuda.tile import TileType
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, I32, Value

Runs = list[list[Value]]

_PAIRED = {name: dtype for dtype, name in PAIRS.items()}


@intrinsic
def blank(typing: Any, shape: Any) -> Typed:
    """Zeros, for a Tag of their dtype, runs and lanes."""
    tile = TileType(*shape.value)
    return tile(shape), lambda *_: ir.Constant(tile.array, None)


@intrinsic
def multiply(typing: Any, sums: TileType, a: TileType, b: TileType) -> Typed:
    """Add the product of each run of `a` with each run of `b` to `sums`, whose runs go by those of `a` first.

    If `b` holds pairs, the whole warp multiplies on the tensor cores, and `a` is rounded to pairs if need be. Four
    neighbouring threads then share the depth of a row, so that a run stands for eight rows. A sum has two lanes, for
    rows `2 * (thread % 4)` and the next of `b`.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        totals, left, right = (kind.unpack_runs(builder, value) for kind, value in zip(signature.args, values))
        if b.dtype in _PAIRED:
            left = left if a.dtype == b.dtype else [formats.encoded(run, _PAIRED[b.dtype], AMPERE) for run in left]
            _multiply_pairs(totals, left, right, formats.NAMES[_PAIRED[b.dtype]])
        else:
            _multiply_reals(totals, left, right)
        return sums.pack([number for run in totals for number in run])

    return sums(sums, a, b), emit


def _multiply_reals(totals: Runs, a: Runs, b: Runs) -> None:
    for lane in range(len(a[0])):
        for total, (left, right) in zip(totals, itertools.product(a, b)):
            total[0] = left[lane] * right[lane] + total[0]


def _multiply_pairs(totals: Runs, a: Runs, b: Runs, name: str) -> None:
    """The instruction fixes which depths a thread holds, but any will do so long as both operands agree."""
    operands = f"{ptx.registers(0, 4)}, {ptx.registers(4, 4)}, {ptx.registers(8, 2)}, {ptx.registers(0, 4)}"
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {operands};"
    for lane, row, column in itertools.product(range(0, len(a[0]), 2), range(0, len(a), 2), range(len(b))):
        words = [a[row + half][lane + later] for later in (0, 1) for half in (0, 1)] + b[column][lane : lane + 2]
        upper, lower = row * len(b) + column, (row + 1) * len(b) + column
        found = ptx.effect(words[0].builder, text, *words, updated=totals[upper] + totals[lower])
        totals[upper], totals[lower] = found[:2], found[2:]


@intrinsic
def load_biased(typing: Any, cursor: Any, bias: TileType) -> Typed:
    """`bias`, which is `BYTE_BIAS`, plus each byte. Setting bits is several times as fast as a conversion.

    Were the bias a constant, the instruction would have no room for another, and take two.
    """
    tile = tile_of(cursor)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = bias.unpack(builder, values[1])[0].bits_as(I32)
        return tile.pack(
            [
                ptx.pure(f"prmt.b32 $0, $1, $2, 0x74{byte}4;", F32, word.cast("zext", I32), bits)
                for run in Access(builder, cursor, values[0]).read()
                for word in run
                for byte in range(word.element.width // 8)
            ]
        )

    return tile(cursor, bias), emit


@intrinsic
def load_levels(typing: Any, cursor: Any, column: Any, table: Any) -> Typed:
    """What a Tag of 16 numbers gives for each four bits of the runs from `column`. The whole warp must call it."""
    tile = tile_of(cursor)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, cursor, values[0], share=2)
        # Each thread holds one entry, and a shuffle looks it up: it ignores all but the low bits of its index.
        lane = ptx.pure("mov.u32 $0, %laneid;", I32, builder=builder) & 15
        entry = Value(builder, F32(0))
        for code, level in enumerate(table.value):
            entry = lane.equals(code).choose(level, entry)
        first = (Value(builder, values[1]).cast("trunc", I32) & 1) << 2 if tile.lanes == 1 else 0
        shuffle = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        levels = []
        for run in access.read():
            codes = [word.cast("zext", I32) >> shift for word in run for shift in range(0, word.element.width, 4)]
            levels += [ptx.convergent(shuffle, F32, entry, code >> first) for code in codes[: tile.lanes]]
        return tile.pack(levels)

    return tile(cursor, types.int64, table), emit
