"""What becomes of a finished sum."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Place
from nkern.cuda.params.matmul import Epilogue, Shares, TileScheduler, WorkTile
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import only
from nkern.cuda.primitives.layout import at, moved, over, single
from nkern.cuda.primitives.memory import load_or, regrouped, store
from nkern.cuda.primitives.reductions import summed
from nkern.cuda.primitives.threads import shared_memory, thread_index
from nkern.cuda.primitives.tile import static_map
from nkern.cuda.templates.scheduler import selected


@cuda.jit(device=True, forceinline=True)
def store_result(sums: Tile, bias: Cursor | None, residual: Cursor | None, y: Cursor, activation: Any) -> None:
    store(y, activation(sums + load_or(bias, -0.0)) + load_or(residual, -0.0))


@cuda.jit(device=True, forceinline=True)
def finish(epilogue: Epilogue, work: WorkTile, sums: Tile, rows: Place, columns: Place) -> None:
    bias, residual, y = static_map(at, static_map(selected, epilogue.matrices, (work,)), (rows, columns))
    store_result(regrouped(sums, y), bias, residual, y, epilogue.activation)


@cuda.jit(device=True, forceinline=True)
def leave_shares(shares: Shares, sums: Tile) -> None:
    share = thread_index() // (shares.threads // shares.count)
    own = over(moved(shares.matrix, shared_memory() + share * shares.matrix.jumps[2]), shares.layout, 0, 0)
    store(only(own, thread_index() % shares.holders == 0), regrouped(sums, own))


@cuda.jit(device=True, forceinline=True)
def finish_shares(scheduler: TileScheduler, shares: Shares, epilogue: Epilogue, work: WorkTile) -> None:
    """Once all the threads have left theirs."""
    matrix, share_bytes = moved(shares.matrix, shared_memory()), shares.matrix.jumps[2]
    entry = thread_index()
    while entry < scheduler.tile_rows * scheduler.tile_columns:
        row, column = entry // scheduler.tile_columns, entry % scheduler.tile_columns
        first = at(matrix, single(row), single(column))
        total = summed(Cursor(first.address, first.mask, shares.count, share_bytes, first.spec), 1)
        finish(epilogue, work, total, single(work.row + row), single(work.column + column))
        entry += shares.threads
