"""Copies, row look-ups, and sums along a row or down a few."""

import math

from nkern.cpu.memory import load, load_index, move, store
from nkern.cpu.records import Line, Row
from nkern.cpu.templates import columns, inside, row_sum, shifted
from nkern.cpu.totals import new_total
from nkern.cpu.vector import inlined


@inlined
def copy(j: int, x: Line, y: Line) -> None:
    move(x, y, j)


@inlined
def take(j: int, indices: Line, table: Line, y: Line) -> None:
    index = load_index(indices)
    if 0 <= index < table.depth:
        move(shifted(table, index * table.pitch, table.stop), y, j)
    else:
        store(y, j, math.nan)


@inlined
def row_total(row: Row, x: Line, y: Line | None) -> None:
    terms = new_total(row)
    for j in columns(row):
        terms += inside(row, j, load(x, j), 0.0)
    store(y, 0, row_sum(row, 0, 0, terms))


@inlined
def fold(j: int, x: Line, y: Line) -> None:
    if x.depth == 0:
        store(y, j, 0.0)
        return
    total = load(x, j)
    for i in range(1, x.depth):
        total += load(shifted(x, i * x.pitch, x.stop), j)
    store(y, j, total)
