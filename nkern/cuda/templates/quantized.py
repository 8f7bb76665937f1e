"""The product with a quantised weight on `mma.sync`. The weight is the left operand, so that few rows waste little.

A block's threads keep a ring of stages full. Its warps share each stage's columns and its K, and decode in registers.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Place
from nkern.cuda.params.matmul import Epilogue, Shares, TileScheduler, WorkTile
from nkern.cuda.params.quantized import Copy, Staging, WarpTiling, Weights
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.codes import load_integers
from nkern.cuda.primitives.fetching import cp_async_commit, cp_async_wait
from nkern.cuda.primitives.layout import at, located, moved, placed
from nkern.cuda.primitives.memory import load
from nkern.cuda.primitives.mma import blank, mma
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block
from nkern.cuda.primitives.tile import as_tile, cut, filled, static_map, static_reduce
from nkern.cuda.templates.dequant import load_row_factors, moved_weights, multiplied_out, stored_factors
from nkern.cuda.templates.epilogue import finish_together
from nkern.cuda.templates.scheduler import work_tile
from nkern.cuda.templates.staging import fetch_factors, put_factors, start_copy


@cuda.jit(device=True, forceinline=True)
def run_quantized(scheduler: TileScheduler, staging: Staging, rest: tuple[Copy, WarpTiling, Shares, Epilogue]) -> None:
    x, tiling, shares, epilogue = rest
    work, stages, stage_bytes = work_tile(scheduler, block_index()), tiling.stages, tiling.stage_bytes
    factors = fetch_factors(staging, work.column, work.start)
    for stage in range(stages - 1):
        _request(staging, x, work, work.start + stage * staging.span, shared_memory() + stage * stage_bytes)
    row_factors = load_row_factors(staging.source, placed(tiling.columns, work.column))
    sums, k, memory, last = blank(tiling.sums), work.start, 0, (stages - 1) * stage_bytes
    while k < work.stop:
        put_factors(staging, factors, shared_memory() + memory)
        factors = fetch_factors(staging, work.column, k + staging.span)
        cp_async_wait(stages - 2)
        sync_block()
        _request(staging, x, work, k + (stages - 1) * staging.span, shared_memory() + last)
        sums = static_reduce(_piece, tiling.pieces, sums, (tiling, staging.staged, row_factors, memory))
        k, last = k + staging.span, memory
        memory = memory + stage_bytes if memory < (stages - 1) * stage_bytes else 0
    sync_block()  # The shares take the place of the stages.
    finish_together(scheduler, shares, epilogue, work, sums * (1 / tiling.unit))


@cuda.jit(device=True, forceinline=True)
def _request(staging: Staging, x: Copy, work: WorkTile, k: int, memory: int) -> None:
    if k < work.stop:
        static_map(start_copy, staging.copies, (work.column, k, memory))
        start_copy(x, work.row, k, memory)
    cp_async_commit()


@cuda.jit(device=True, forceinline=True)
def _piece(skipped: int, sums: Tile, tiling: WarpTiling, staged: Weights, row_factors: Any, memory: int) -> Tile:
    memory, k = shared_memory() + memory, Place(placed(tiling.ks, 0).first, as_tile(skipped))
    x = load(at(moved(tiling.x, memory), placed(tiling.rows, 0), k))
    return tiling.accumulate(sums, x, moved_weights(staged, memory), row_factors, placed(tiling.columns, 0), k, tiling)


@cuda.jit(device=True, forceinline=True)
def by_weights(sums: Tile, x: Tile, weights: Weights, row_factors: Any, n: Place, k: Place, _: WarpTiling) -> Tile:
    return mma(sums, weights.decoder(weights, row_factors, n, k), x)


@cuda.jit(device=True, forceinline=True)
def by_codes(sums: Tile, x: Tile, weights: Weights, _: Any, n: Place, k: Place, tiling: WarpTiling) -> Tile:
    """For a piece that is one block. With few rows, its sums are fewer to scale than its weights."""
    codes, high = static_map(located, weights.planes, (n, k))
    integers = load_integers(codes, high, k.first, weights.coding.spec, tiling.x.spec)
    scale, offset = multiplied_out(weights, stored_factors(weights, n, k))
    return _offset(sums + scale * mma(filled(sums, 0), integers, x), weights.factors[2], offset, x, tiling)


@cuda.jit(device=True, forceinline=True)
def _offset(sums: Tile, offsets: Any, offset: Tile, x: Tile, tiling: WarpTiling) -> Tile:
    if offsets is None:
        return sums
    totals = mma(filled(cut(sums, 2)[0], 0), blank(tiling.ones) + tiling.unit, x)
    return sums + offset * cut(totals, 1)[0]
