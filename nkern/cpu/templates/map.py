"""The loops that run a kernel on every element."""

from typing import Any

from numba import njit

from nkern.cpu.params.rows import Grid
from nkern.cpu.primitives.lines import row_of
from nkern.cpu.primitives.memory import prefetch_along
from nkern.cpu.primitives.vector import INLINE, static_map


@njit(**INLINE)
def run_map(chunk: int, grid: Grid, kernel: Any, operands: Any, extras: Any, streams: int) -> None:
    """Call `kernel(j, *operands, *extras)` for each Vector's worth of elements. If it `streams`, it fetches ahead."""
    left = min(grid.share, grid.rows * grid.width - chunk * grid.share)
    number, start = divmod(chunk * grid.share, grid.width)
    while left > 0:
        stop = min(grid.width, start + left)
        lines = row_of(operands, grid, number, stop)
        for j in range(start, stop, grid.lanes):
            if streams:
                static_map(prefetch_along, lines, (j,))
            kernel(j, *(lines + extras))
        left -= stop - start
        number, start = number + 1, 0


@njit(**INLINE)
def run_tiles(chunk: int, grid: Grid, kernel: Any, operands: Any, extras: Any) -> None:
    """`run_map` for a transposed operand: a few columns of all the chunk's rows, while their cache lines last."""
    for start in range(0, grid.width, grid.lanes):
        for number in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
            kernel(start, *(row_of(operands, grid, number, grid.width) + extras))
