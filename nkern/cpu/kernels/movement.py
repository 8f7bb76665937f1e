"""Copies, row look-ups, and sums along a row or down a few."""

import math

from numba import njit

from nkern.cpu.params.rows import Line, Row
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.memory import load, load_index, move, prefetch_along, store
from nkern.cpu.primitives.totals import new_total
from nkern.cpu.primitives.vector import INLINE
from nkern.cpu.templates.reductions import columns, inside, row_sum


@njit(**INLINE)
def copy(j: int, x: Line, y: Line) -> None:
    move(x, y, j)


@njit(**INLINE)
def _look_up(j: int, indices: Line, table: Line, y: Line, missing: float) -> None:
    index = load_index(indices)
    if 0 <= index < table.extra_size:
        row = entry(table, index, table.stop)
        prefetch_along(row, j)
        move(row, y, j)
    else:
        store(y, j, missing)


@njit(**INLINE)
def take_codes(j: int, indices: Line, table: Line, y: Line) -> None:
    _look_up(j, indices, table, y, 0.0)


@njit(**INLINE)
def take(j: int, indices: Line, table: Line, y: Line) -> None:
    _look_up(j, indices, table, y, math.nan)


@njit(**INLINE)
def row_total(row: Row, x: Line, y: Line | None) -> None:
    terms = new_total(row)
    for j in columns(row):
        terms += inside(row, j, load(x, j), 0.0)
    store(y, 0, row_sum(row, 0, 0, terms))


@njit(**INLINE)
def column_sums(j: int, x: Line, y: Line) -> None:
    if x.extra_size == 0:
        store(y, j, 0.0)
        return
    total = load(x, j)
    for i in range(1, x.extra_size):
        total += load(entry(x, i, x.stop), j)
    store(y, j, total)
