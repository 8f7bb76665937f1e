"""Primitives on blocks of registers, which are tuples of Vectors."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nkern.cpu.primitives.vector import shuffled
from nkern.jit.lowering import Typed
from nkern.jit.values import Value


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


@intrinsic
def dealt(typing: Any, vectors: Any) -> Typed:
    """The elements of these Vectors, dealt out in turn to as many others."""
    return _reordered(vectors, lambda i, lane: lane * len(vectors) + i)


@intrinsic
def interleaved(typing: Any, vectors: Any) -> Typed:
    """The reverse of `dealt`."""
    count, lanes = len(vectors), vectors[0].lanes
    return _reordered(vectors, lambda i, lane: (i * lanes + lane) % count * lanes + (i * lanes + lane) // count)


def _reordered(vectors: Any, source: Callable[[int, int], int]) -> Typed:
    """`source` gives a lane's place among all the elements. There is a power of two of Vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        joined = _vectors(builder, values[0])
        while len(joined) > 1:
            joined = [shuffled(a, b, range(2 * (a.lanes or 0))) for a, b in zip(joined[::2], joined[1::2])]
        orders = [[source(i, lane) for lane in range(vectors[0].lanes)] for i in range(len(vectors))]
        return context.make_tuple(builder, vectors, [shuffled(joined[0], joined[0], order).raw for order in orders])

    return vectors(vectors), emit
