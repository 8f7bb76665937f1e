"""What becomes of a finished sum."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Matrix, Place
from nkern.cuda.params.matmul import Epilogue, TileScheduler, WorkTile
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.fetching import prefetch
from nkern.cuda.primitives.layout import at, single
from nkern.cuda.primitives.memory import itemsize, load_or, regrouped, store
from nkern.cuda.primitives.threads import thread_index
from nkern.cuda.primitives.tile import first_given, static_map
from nkern.cuda.templates.scheduler import selected


@cuda.jit(device=True, forceinline=True)
def store_result(sums: Tile, bias: Cursor | None, residual: Cursor | None, y: Cursor, activation: Any) -> None:
    store(y, activation(sums + load_or(bias, -0.0)) + load_or(residual, -0.0))


@cuda.jit(device=True, forceinline=True)
def finish(epilogue: Epilogue, work: WorkTile, sums: Tile, rows: Place, columns: Place) -> None:
    bias, residual, y = static_map(at, static_map(selected, epilogue.matrices, (work,)), (rows, columns))
    store_result(regrouped(sums, y), bias, residual, y, epilogue.activation)


@cuda.jit(device=True, forceinline=True)
def fetch_residual(epilogue: Epilogue, scheduler: TileScheduler, work: WorkTile) -> None:
    """Into the L2 cache, a row to a thread, so that the tensor cores stand idle for less long at the tile's end."""
    if thread_index() < scheduler.tile_rows:
        static_map(_fetch_row, (epilogue.matrices[1],), (work, scheduler.tile_columns))


@cuda.jit(device=True, forceinline=True)
def _fetch_row(matrix: Matrix, work: WorkTile, columns: int) -> None:
    if matrix.step == itemsize(matrix.spec):
        width = min(columns, first_given(matrix.columns, work.column + columns) - work.column)
        first = at(selected(matrix, work), single(work.row + thread_index()), single(work.column))
        prefetch(first, width * matrix.step)
