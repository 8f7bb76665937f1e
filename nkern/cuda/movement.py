"""Copies, row look-ups, and sums along a row or down a few."""

import math

from nkern.cuda.cursors import only, shifted
from nkern.cuda.memory import load, load_index, move, store, zeros
from nkern.cuda.records import Cursor, Row, Tile
from nkern.cuda.reductions import row_sums
from nkern.cuda.templates import store_once
from nkern.cuda.tile import as_integer, inlined


@inlined
def copy(x: Cursor, y: Cursor) -> None:
    move(x, y)


@inlined
def take(indices: Cursor, table: Cursor, y: Cursor) -> None:
    index = as_integer(load_index(indices))  # A thread's runs are all in one row.
    if 0 <= index < table.depth:
        move(shifted(table, index * table.pitch), y)
    else:
        store(y, math.nan)


@inlined
def row_total(row: Row, x: Cursor, y: Cursor | None) -> None:
    (total,) = row_sums(row, 0, (load(x),))
    store_once(row, y, total)


@inlined
def fold(x: Cursor, y: Cursor) -> None:
    store(y, summed(x, 16))


@inlined
def summed(x: Cursor, batch: int) -> Tile:
    """The sum over the depth of `x`, with `batch` loads in flight together."""
    total, first = zeros(x), 0
    while first < x.depth:
        for i in range(batch):
            total += load(only(shifted(x, (first + i) * x.pitch), first + i < x.depth))
        first += batch
    return total
