"""The loops that run a kernel on every row.

A template works through one chunk of its task. Chunks depend on the shape alone, so the number of threads
never changes a result.
"""

from typing import Any

from numba import njit

from nkern.cpu.params.rows import Bands, Grid, Line, Row, Splits, Vector
from nkern.cpu.primitives.lines import entry, row_of
from nkern.cpu.primitives.memory import store
from nkern.cpu.primitives.vector import INLINE, static_map


@njit(**INLINE)
def run_rows(
    chunk: int,
    grid: Grid,
    splitting: Splits,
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
    rest, split_index = divmod(chunk, splitting.splits)
    partial, phase = divmod(rest, phases)
    start = split_index * splitting.length
    stop = min(start + splitting.length, grid.width)
    static_map(_clear, sums, (partial * period + phase, period // phases, start, stop, grid.lanes))
    for number in range(partial * grid.share + phase, min((partial + 1) * grid.share, grid.rows), phases):
        row = Row(start, stop, number, split_index, reciprocal, grid, splitting, False, 0)
        lines = row_of(operands, grid, number, stop) + static_map(entry, sums, (partial * period + phase, stop))
        kernel(row, *(lines + extras))
        phase = phase + phases if phase + phases < period else phase + phases - period


@njit(**INLINE)
def run_across(
    chunk: int, grid: Grid, splitting: Splits, bands: Bands, reciprocal: Vector, kernel: Any, operands: Any, extras: Any
) -> None:
    """`run_rows` where rows are neighbours in memory, and their elements are not. Each lane takes a row."""
    for band in range(chunk * grid.share, min((chunk + 1) * grid.share, bands.count)):
        block, place = divmod(band, bands.in_block)
        first = place * bands.lanes
        number = block * bands.block_rows + first
        row = Row(0, grid.width, number, 0, reciprocal, grid, splitting, True, bands.block_rows * bands.folded)
        kernel(row, *(row_of(operands, grid, number, bands.block_rows - first) + extras))


@njit(**INLINE)
def _clear(line: Line, first: int, count: int, start: int, stop: int, lanes: int) -> None:
    for index in range(first, first + count):
        for j in range(start, stop, lanes):
            store(entry(line, index, stop), j, 0.0)
