"""The loops that CPU kernels run in, two for maps and two for rows, and the reductions of a row kernel.

A template works through one chunk of its task. Chunks depend on the shape alone, so the number of threads
never changes a result.
"""

from typing import Any

import numpy as np

from nkern.cpu.memory import first_lanes, load, reals_at, store
from nkern.cpu.records import Bands, Cut, Grid, Line, Row, Total, Vector
from nkern.cpu.totals import value_of
from nkern.cpu.vector import each, filled, inlined, lane_max, lane_sum
from nkern.tasks import ROUND_BYTES


@inlined
def shifted(line: Line, distance: int, stop: int) -> Line:
    return Line(line.address + distance, line.jumps, line.step, line.repeat, line.depth, line.pitch, stop, line.form)


@inlined
def _row_of(operands: Any, grid: Grid, number: int, stop: int) -> Any:
    return each(seek, operands, (number, each(_wraps, grid.spans, (number,)), stop))


@inlined
def _wraps(span: int, number: int) -> Any:
    # Most spans are padding, and a division can cost more than a short row.
    return number if span == 1 else np.int64(np.uint64(number) // np.uint64(span))


@inlined
def seek(line: Line, number: int, wraps: tuple[int, ...], stop: int) -> Line:
    distance = number * line.jumps[0]
    for axis in range(len(wraps)):
        distance += wraps[axis] * line.jumps[axis + 1]
    return shifted(line, distance, stop)


@inlined
def run_map(chunk: int, grid: Grid, kernel: Any, operands: Any, extras: Any) -> None:
    """Call `kernel(j, *operands, *extras)` for each Vector's worth of elements."""
    left = min(grid.share, grid.rows * grid.width - chunk * grid.share)
    number, start = divmod(chunk * grid.share, grid.width)
    while left > 0:
        stop = min(grid.width, start + left)
        arguments = _row_of(operands, grid, number, stop) + extras
        for j in range(start, stop, grid.lanes):
            kernel(j, *arguments)
        left -= stop - start
        number, start = number + 1, 0


@inlined
def run_tiles(chunk: int, grid: Grid, kernel: Any, operands: Any, extras: Any) -> None:
    """`run_map` for a transposed operand: a few columns of all the chunk's rows, while their cache lines last."""
    for start in range(0, grid.width, grid.lanes):
        for number in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
            kernel(start, *(_row_of(operands, grid, number, grid.width) + extras))


@inlined
def run_rows(
    chunk: int,
    grid: Grid,
    cut: Cut,
    period: int,
    phases: int,
    reciprocal: Vector,
    kernel: Any,
    operands: Any,
    sums: Any,
    extras: Any,
) -> None:
    """Call `kernel(row, *operands, *sums, *extras)` for each row. A chunk has its own part of each sum.

    `phases` is 1 or the period: that many chunks share a part, and take its rows in turn.
    """
    rest, segment = divmod(chunk, cut.segments)
    part, phase = divmod(rest, phases)
    start = segment * cut.length
    stop = min(start + cut.length, grid.width)
    each(_clear, sums, (part * period + phase, period // phases, start, stop, grid.lanes))
    for number in range(part * grid.share + phase, min((part + 1) * grid.share, grid.rows), phases):
        row = Row(start, stop, number, segment, reciprocal, grid, cut, False)
        lines = _row_of(operands, grid, number, stop) + each(entry, sums, (part * period + phase, stop))
        kernel(row, *(lines + extras))
        phase = phase + phases if phase + phases < period else phase + phases - period


@inlined
def run_across(
    chunk: int, grid: Grid, cut: Cut, bands: Bands, reciprocal: Vector, kernel: Any, operands: Any, extras: Any
) -> None:
    """`run_rows` where rows are neighbours in memory, and their elements are not. Each lane takes a row."""
    for band in range(chunk * grid.share, min((chunk + 1) * grid.share, bands.count)):
        block, place = divmod(band, bands.in_block)
        first = place * bands.lanes
        number = block * bands.block_rows + first
        row = Row(0, grid.width, number, 0, reciprocal, grid, cut, True)
        kernel(row, *(_row_of(operands, grid, number, bands.block_rows - first) + extras))


@inlined
def entry(line: Line, index: int, stop: int) -> Line:
    return shifted(line, index * line.pitch, stop)


@inlined
def _clear(line: Line, first: int, count: int, start: int, stop: int, lanes: int) -> None:
    for index in range(first, first + count):
        for j in range(start, stop, lanes):
            store(entry(line, index, stop), j, 0.0)


@inlined
def columns(row: Row) -> range:
    """Where each of the row's Vectors starts."""
    return range(row.start, row.stop, row.grid.lanes)


@inlined
def inside(row: Row, j: int, vector: Vector, fill: float) -> Vector:
    """`vector`, with `fill` in the lanes that lie past the row's end."""
    return vector if row.across else first_lanes(row.stop - j, vector, fill)


@inlined
def vector_of(row: Row, value: float) -> Vector:
    return filled(row.reciprocal, value)


@inlined
def accumulate(total: Line | None, j: int, term: Vector) -> None:
    if total is not None:
        store(total, j, load(total, j) + term)


@inlined
def row_sum(row: Row, turn: int, place: int, total: Total) -> Vector:
    """`total` over the whole row: number `place` of the kernel's round `turn`."""
    terms = value_of(total)
    return terms if row.across else vector_of(row, _join_segments(row, turn, place, lane_sum(terms), False))


@inlined
def row_mean(row: Row, turn: int, place: int, total: Total) -> Vector:
    return row_sum(row, turn, place, total) * row.reciprocal


@inlined
def row_max(row: Row, turn: int, terms: Vector) -> Vector:
    return terms if row.across else vector_of(row, _join_segments(row, turn, 0, lane_max(terms), True))


@inlined
def _join_segments(row: Row, turn: int, place: int, own: float, greatest: bool) -> float:
    """In the launch for round `turn`, note this segment's share; in later ones, combine all the shares."""
    cut = row.cut
    if not cut.split or turn > cut.stage:
        return own
    first = cut.totals + (turn * row.grid.rows + row.number) * cut.segments * ROUND_BYTES
    if turn == cut.stage:
        reals_at(first + row.segment * ROUND_BYTES, own)[place] = own
        return own
    total = reals_at(first, own)[place]
    for segment in range(1, cut.segments):
        share = reals_at(first + segment * ROUND_BYTES, own)[place]
        total = max(total, share) if greatest else total + share
    return total
