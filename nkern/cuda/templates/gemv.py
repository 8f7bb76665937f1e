"""The GEMV, for a few rows, whose time goes on reading the weight: once, and as it is stored.

A block takes a few of the weight's rows, and its warps share K.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.matmul import Epilogue, GemvLayout, TileScheduler
from nkern.cuda.params.quantized import Weights
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.fetching import prefetch
from nkern.cuda.primitives.layout import at, located, placed, single
from nkern.cuda.primitives.maths import plus
from nkern.cuda.primitives.memory import load
from nkern.cuda.primitives.mma import blank, mma
from nkern.cuda.primitives.reductions import across_warp
from nkern.cuda.primitives.threads import block_index, sync_block, thread_index, warp_index
from nkern.cuda.primitives.tile import static_map, static_reduce
from nkern.cuda.templates.dequant import load_row_factors, selected_weights
from nkern.cuda.templates.epilogue import finish_shares, leave_shares
from nkern.cuda.templates.scheduler import selected, work_tile


@cuda.jit(device=True, forceinline=True)
def run_gemv(scheduler: TileScheduler, gemv: GemvLayout, x: Matrix, weights: Weights, epilogue: Epilogue) -> None:
    work, shares = work_tile(scheduler, block_index()), gemv.shares
    m, n = placed(gemv.rows, work.row), placed(gemv.columns, work.column)
    given = selected(x, work), selected_weights(weights, work), load_row_factors(weights, n), m, n
    sums, k = blank(gemv.sums), work.start + warp_index() * gemv.warp_span
    while k < work.stop:
        sums = static_reduce(_add, static_map(_piece, gemv.pieces, (placed(gemv.ks, k).first, given)), sums, ())
        k += shares.threads // WARP * gemv.warp_span
    leave_shares(shares, across_warp(sums, shares.holders, plus))
    sync_block()
    finish_shares(scheduler, shares, epilogue, work)


@cuda.jit(device=True, forceinline=True)
def fetch_early(scheduler: TileScheduler, gemv: GemvLayout, x: Matrix, weights: Weights, epilogue: Epilogue) -> None:
    """Memory would be idle between two kernels."""
    if block_index() < gemv.first_wave and thread_index() < scheduler.tile_columns:
        work = work_tile(scheduler, block_index())
        codes = selected_weights(weights, work).planes[0]
        row = located(codes, single(work.column + thread_index()), single(work.start))
        prefetch(row, min((work.stop - work.start) // codes.cover * codes.matrix.step, gemv.early_bytes))


@cuda.jit(device=True, forceinline=True)
def _piece(skipped: int, k: int, given: Any) -> tuple[Tile, Tile]:
    x, weights, row_factors, m, n = given
    return weights.decoder(weights, row_factors, n, single(k + skipped)), load(at(x, m, single(k + skipped)))


@cuda.jit(device=True, forceinline=True)
def _add(piece: tuple[Tile, Tile], sums: Tile) -> Tile:
    return mma(sums, piece[0], piece[1])
