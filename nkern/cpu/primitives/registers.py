"""Primitives on blocks of registers, which are tuples of Vectors."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nkern.cpu.primitives.vector import joined, shuffled
from nkern.jit.lowering import Typed
from nkern.jit.values import I32, Value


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
            low, high = _exchanging(bit, size)
            rows = [shuffled(rows[i & ~bit], rows[i | bit], high if i & bit else low) for i in range(size)]
        return context.make_tuple(builder, square, [row.raw for row in rows])

    return square(square), emit


@intrinsic
def lane_sums(typing: Any, vectors: Any) -> Typed:
    """The sum of each Vector's lanes. Two share every addition, which takes a third of the steps."""
    lanes = vectors[0].lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, places = _vectors(builder, values[0]), [(i, 0) for i in range(len(vectors))]
        for bit in (lanes >> power for power in range(1, lanes.bit_length())):
            low, high = _exchanging(bit, lanes)
            rows = [shuffled(a, b, low) + shuffled(a, b, high) for a, b in zip(rows[::2], [*rows[1::2], rows[-1]])]
            places = [(row // 2, lane + row % 2 * bit) for row, lane in places]
        sums = [builder.extract_element(rows[row].raw, I32(lane)) for row, lane in places]
        return context.make_tuple(builder, signature.return_type, sums)

    return types.UniTuple(vectors[0].scalar, len(vectors))(vectors), emit


def _exchanging(bit: int, lanes: int) -> tuple[list[int], list[int]]:
    """The two shuffles of a pair of Vectors that exchange this bit of a lane's number with which Vector it is in."""
    low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
    return low, [lane + bit for lane in low]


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
        whole = joined(_vectors(builder, values[0]))
        orders = [[source(i, lane) for lane in range(vectors[0].lanes)] for i in range(len(vectors))]
        return context.make_tuple(builder, vectors, [shuffled(whole, whole, order).raw for order in orders])

    return vectors(vectors), emit
