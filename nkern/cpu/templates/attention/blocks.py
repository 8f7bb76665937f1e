"""Moves blocks between the arrays and scratch, where they are widened and lie side by side, and multiplies them."""

from numba import njit

from nkern.cpu.params.attention import Batch, Scratch, Sequence, Workspace
from nkern.cpu.params.matmul import RegisterTile
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry, load_at, own
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.registers import add_outer, transposed
from nkern.cpu.primitives.vector import INLINE, static_map
from nkern.cpu.templates.attention.batch import line_at, row_at
from nkern.cpu.templates.attention.paging import run_at


@njit(**INLINE)
def opened(work: Workspace, chunk: int) -> Workspace:
    """A chunk's own part."""
    wide, panels = Scratch(*static_map(own, work.wide, (chunk,))), Scratch(*static_map(own, work.panels, (chunk,)))
    return Workspace(wide, panels, work.tile, work.square)


@njit(**INLINE)
def below(scratch: Scratch, rows: int) -> Scratch:
    return Scratch(*static_map(entry, scratch, (rows, 0)))


@njit(**INLINE)
def rounded_up(size: int, grain: int) -> int:
    return (size + grain - 1) // grain * grain


@njit(**INLINE)
def gather_keys(
    array: Line, batch: Batch, sequence: Sequence, head: int, start: int, stop: int, size: int, rows: Line, lanes: int
) -> None:
    """A row of scratch for each of these keys of k or v, with zeros up to a whole Vector."""
    key = start
    while key < stop:
        page, first, count = run_at(batch, sequence, key, stop)
        for i in range(count):
            source, target = line_at(array, page, first + i, head, size), entry(rows, key - start + i, 0)
            for j in range(0, size, lanes):
                store(target, j, load(source, j))
        key += count


@njit(**INLINE)
def gather_rows(
    array: Line, batch: Batch, sequence: Sequence, head: int, top: int, bottom: int, size: int, rows: Line, lanes: int
) -> None:
    """A panel's rows of an array like q. The last is repeated, so that no lane works on what scratch held before."""
    for i in range(lanes):
        source = row_at(array, batch, sequence, head, min(top + i, bottom - 1), size)
        for j in range(0, size, lanes):
            store(entry(rows, i, 0), j, load(source, j))


@njit(**INLINE)
def scatter_rows(
    rows: Line, array: Line, batch: Batch, sequence: Sequence, head: int, top: int, bottom: int, size: int, lanes: int
) -> None:
    for i in range(bottom - top):
        target = row_at(array, batch, sequence, head, top + i, size)
        for j in range(0, size, lanes):
            store(target, j, load(entry(rows, i, 0), j))


@njit(**INLINE)
def transpose(source: Line, target: Line, rows: int, columns: int, square: tuple[int, ...]) -> None:
    """Between scratch's `pieces`, in whole squares."""
    side = len(square)
    for i in range(0, rows, side):
        for j in range(0, columns, side):
            turned = transposed(static_map(load_at, square, (j, 0, entry(source, i, 0))))
            for n in range(side):
                store(entry(target, j + n, 0), i, turned[n])


@njit(**INLINE)
def fill(panel: Line, rows: int, number: float) -> None:
    for i in range(rows):
        store(entry(panel, i, 0), 0, number)


@njit(**INLINE)
def add_transposed(
    tile: RegisterTile, numbers: Line, panel: Line, terms: int, sums: Line, size: int, factor: Vector
) -> None:
    """`sums = factor * sums + numbers.T @ panel`, for `size` rows and the rest of their last register tile."""
    for first in range(0, size, len(tile.rows)):
        totals = tile.zeros
        for k in range(terms):
            column = static_map(_number_at, tile.rows, (first, entry(numbers, k, 0)))
            totals = add_outer(totals, column, (load_at(k, 0, 0, panel),))
        for i in range(len(totals)):
            line = entry(sums, first + i, 0)
            store(line, 0, factor * load(line, 0) + totals[i])


@njit(**INLINE)
def _number_at(offset: int, first: int, line: Line) -> Vector:
    return load(line, first + offset)
