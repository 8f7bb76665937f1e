"""Copies, row look-ups, and sums along a row or down a few."""

import math

from numba import cuda

from nkern.cuda.params.views import Cursor, Row
from nkern.cuda.primitives.cursors import shifted
from nkern.cuda.primitives.memory import load, load_index, move, store
from nkern.cuda.primitives.reductions import row_sums, summed
from nkern.cuda.primitives.tile import as_integer
from nkern.cuda.templates.rows import store_once


@cuda.jit(device=True, forceinline=True)
def copy(x: Cursor, y: Cursor) -> None:
    move(x, y)


@cuda.jit(device=True, forceinline=True)
def _look_up(indices: Cursor, table: Cursor, y: Cursor, missing: float) -> None:
    index = as_integer(load_index(indices))  # A thread's vectors are all in one row.
    if 0 <= index < table.extra_size:
        move(shifted(table, index * table.pitch), y)
    else:
        store(y, missing)


@cuda.jit(device=True, forceinline=True)
def take_codes(indices: Cursor, table: Cursor, y: Cursor) -> None:
    _look_up(indices, table, y, 0.0)


@cuda.jit(device=True, forceinline=True)
def take(indices: Cursor, table: Cursor, y: Cursor) -> None:
    _look_up(indices, table, y, math.nan)


@cuda.jit(device=True, forceinline=True)
def row_total(row: Row, x: Cursor, y: Cursor | None) -> None:
    (total,) = row_sums(row, 0, (load(x),))
    store_once(row, y, total)


@cuda.jit(device=True, forceinline=True)
def column_sums(x: Cursor, y: Cursor) -> None:
    store(y, summed(x, 16))
