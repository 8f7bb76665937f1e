"""Copies, row look-ups, and sums down a few rows."""

import math

from nkern.cuda.cursors import only, shifted
from nkern.cuda.memory import load, load_index, move, store, zeros
from nkern.cuda.records import Cursor
from nkern.cuda.tile import inlined

_BATCH = 16  # Loads that are in flight together.


@inlined
def copy(x: Cursor, y: Cursor) -> None:
    move(x, y)


@inlined
def take(indices: Cursor, table: Cursor, y: Cursor) -> None:
    index = load_index(indices)
    found = (index >= 0) & (index < table.depth)
    move(only(shifted(table, index * table.pitch), found), only(y, found))
    store(only(y, ~found), math.nan)


@inlined
def fold(x: Cursor, y: Cursor) -> None:
    total = zeros(x)
    for first in range(0, x.depth, _BATCH):
        for i in range(_BATCH):
            total += load(only(shifted(x, (first + i) * x.pitch), first + i < x.depth))
    store(y, total)
