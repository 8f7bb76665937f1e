"""Rows on their way to shared memory, and the two products of them there: with `mma.sync`, or in plain arithmetic."""

import math
from typing import Any

from numba import cuda

from nkern.cuda.params.attention import Reader, Schedule, Staged, Work
from nkern.cuda.params.mma import MMA_K, QUAD
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import only
from nkern.cuda.primitives.fetching import cp_async_wait_all, cp_async_zfill
from nkern.cuda.primitives.layout import along_rows, at, moved, over, placed, single
from nkern.cuda.primitives.memory import store
from nkern.cuda.primitives.mma import blank, load_operand, mma
from nkern.cuda.primitives.threads import shared_memory, shfl_xor, sync_block, thread_index
from nkern.cuda.primitives.tile import any_of, as_row, cut_columns, static_reduce
from nkern.cuda.templates.attention.rows import step_rows, tile_rows

_PIECE = MMA_K // QUAD  # A thread's share of a row of the left operand.


@cuda.jit(device=True, forceinline=True)
def fetch_tile(operand: Staged, schedule: Schedule, work: Work) -> None:
    """Start copying the work tile's own rows."""
    rows = tile_rows(operand.matrix, schedule, work, work.head, operand.layout.rows)
    columns = placed(operand.layout.columns, 0)
    cp_async_zfill(along_rows(operand.matrix, rows, columns), along_rows(operand.shared, _places(operand), columns))


@cuda.jit(device=True, forceinline=True)
def fetch_step(operand: Staged, schedule: Schedule, work: Work, head: int, column: int) -> None:
    """Start copying the rows of the step from `column`. Those that are not wanted become 0, and lost ones NaN."""
    rows, lost = step_rows(operand.matrix, schedule.batch.pages, work, head, placed(operand.layout.rows, column))
    places, columns = _places(operand), placed(operand.layout.columns, 0)
    cp_async_zfill(along_rows(operand.matrix, rows, columns), along_rows(operand.shared, only(places, ~lost), columns))
    if any_of(lost):
        store(along_rows(operand.shared, only(places, lost), columns), math.nan)


@cuda.jit(device=True, forceinline=True)
def _places(operand: Staged) -> Cursor:
    return at(moved(operand.shared, shared_memory()), placed(operand.layout.rows, 0), single(0))


@cuda.jit(device=True, forceinline=True)
def await_fetches(operand: Staged) -> None:
    """Until all that the block has fetched is there, and all that it was reading may be overwritten."""
    cp_async_wait_all(operand.matrix.spec)
    sync_block()


@cuda.jit(device=True, forceinline=True)
def dots(a: Staged, b: Staged, shape: Any) -> Tile:
    """An accumulator of each row of `a` times each row of `b`."""
    sums = blank(shape)
    for first in range(0, a.width, a.span):
        sums = static_reduce(_add_dots, a.steps, sums, (first, a.dotted, b.dotted))
    return sums


@cuda.jit(device=True, forceinline=True)
def _add_dots(step: int, sums: Tile, first: int, a: Reader, b: Reader) -> Tile:
    return mma(sums, _read(a, 0, first + step), _read(b, 0, first + step))


@cuda.jit(device=True, forceinline=True)
def _read(reader: Reader, row: int, column: int) -> Tile:
    return load_operand(over(moved(reader.matrix, shared_memory()), reader.layout, row, column), reader.role)


@cuda.jit(device=True, forceinline=True)
def add_weighted(sums: Tile, weights: Tile, rows: Staged) -> Tile:
    """`sums + weights @ rows`, for two accumulators."""
    return rows.add(sums, weights, rows.summed, rows.sums)


@cuda.jit(device=True, forceinline=True)
def add_by_mma(sums: Tile, weights: Tile, reader: Reader, shape: Any) -> Tile:
    return static_reduce(_add_piece, cut_columns(weights, _PIECE), (sums, 0), (reader,))[0]


@cuda.jit(device=True, forceinline=True)
def _add_piece(weights: Tile, state: tuple[Tile, int], reader: Reader) -> tuple[Tile, int]:
    sums, row = state
    return mma(sums, weights, _read(reader, row, 0)), row + MMA_K


@cuda.jit(device=True, forceinline=True)
def add_plainly(sums: Tile, weights: Tile, reader: Reader, shape: Any) -> Tile:
    """A thread takes the weights of each thread of its quad in turn."""
    own = blank(shape)  # Summed apart, so that the chain of roundings is short.
    for distance in range(QUAD):
        first = (thread_index() ^ distance) % QUAD * 2
        own = static_reduce(_add_row, cut_columns(shfl_xor(weights, distance), 1), (own, first), (reader,))[0]
    return sums + own


@cuda.jit(device=True, forceinline=True)
def _add_row(weights: Tile, state: tuple[Tile, int], reader: Reader) -> tuple[Tile, int]:
    """They are for two neighbouring rows of every eight."""
    sums, row = state
    return sums + weights * as_row(_read(reader, row, 0)), row + 1 + (row & 1) * 6
