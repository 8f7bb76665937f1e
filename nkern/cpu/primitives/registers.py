"""Primitives on blocks of registers, which are tuples of Vectors, and tables that fit in registers."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nkern.cpu.params import host
from nkern.cpu.primitives.vector import VectorType, shuffled
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, I32, Value, call


def _vectors(builder: ir.IRBuilder, block: Any) -> list[Value]:
    return [Value(builder, vector) for vector in cgutils.unpack_tuple(builder, block)]


@intrinsic
def add_outer(typing: Any, sums: Any, left: Any, right: Any) -> Typed:
    """`sums`, plus the product of each of `left` with each of `right`, row by row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        totals, rows, columns = (_vectors(builder, block) for block in values)
        pairs = [(a, b) for a in rows for b in columns]
        added = [a.intrinsic("fmuladd", b, total).raw for (a, b), total in zip(pairs, totals, strict=True)]
        return context.make_tuple(builder, sums, added)

    return sums(sums, left, right), emit


@intrinsic
def transposed(typing: Any, square: Any) -> Typed:
    """As many Vectors as each has lanes, with rows and columns exchanged."""
    size = len(square)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _vectors(builder, values[0])
        for bit in (1 << power for power in range(size.bit_length() - 1)):
            # Exchange this bit of the row's number with that of the lane's.
            low = [size + lane - bit if lane & bit else lane for lane in range(size)]
            high = [lane + bit for lane in low]
            rows = [shuffled(rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(size)]
        return context.make_tuple(builder, square, [row.raw for row in rows])

    return square(square), emit


def table_of(entries: Sequence[float]) -> Any:
    """A primitive that picks among 16 float32 numbers by the low four bits of each lane."""

    @intrinsic
    def look_up(typing: Any, indices: VectorType) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _picked(entries, Value(builder, values[0])).raw

        return VectorType("float32", indices.lanes)(indices), emit

    return look_up


def _picked(entries: Sequence[float], indices: Value) -> Value:
    builder, lanes = indices.builder, indices.lanes or 0

    def permuted(name: str, some: Sequence[float]) -> Value:
        table = ir.VectorType(F32, lanes)(list(some))
        return indices.new(call(builder, f"llvm.x86.{name}", table.type, [table, indices.raw]))

    if host.HAS_MASKS and lanes == 16:
        return permuted("avx512.permvar.sf.512", entries)
    if host.HAS_PERMUTES and lanes == 8:
        return (indices << 28 < 0).choose(permuted("avx2.permps", entries[8:]), permuted("avx2.permps", entries[:8]))
    if lanes > 8:
        halves = (shuffled(indices, indices, range(first, first + lanes // 2)) for first in (0, lanes // 2))
        low, high = (_picked(entries, half) for half in halves)
        return shuffled(low, high, range(lanes))
    table = cgutils.global_constant(builder, "entries", ir.ArrayType(F32, len(entries))(list(entries)))
    result, places = ir.VectorType(F32, lanes)(None), (indices & 15).raw
    for lane in map(I32, range(lanes)):
        place = builder.gep(table, [I32(0), builder.extract_element(places, lane)])
        result = builder.insert_element(result, builder.load(place), lane)
    return indices.new(result)
