"""Hopper's product with a quantised weight. It is the transposed one: `wgmma` takes only its left operand from
registers, and that is where the consumers decode the weight. A producer warpgroup fills the pipeline.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Place
from nkern.cuda.params.matmul import Epilogue, TileScheduler, WorkTile
from nkern.cuda.params.mma import BOX, WARPGROUP, Pipeline, Turn
from nkern.cuda.params.quantized import CHUNK_ROWS, Staging, WarpgroupTiling
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.hopper import (
    barrier_sync,
    cp_async_arrive,
    elect_one,
    give_registers,
    take_registers,
    tensor_map,
    tma_load,
    wgmma,
    wgmma_wait,
    wgmma_wait_previous,
)
from nkern.cuda.primitives.layout import placed
from nkern.cuda.primitives.mma import blank, paired
from nkern.cuda.primitives.threads import block_index, mbarrier_expect_tx, sync_block, warp_index
from nkern.cuda.primitives.tile import as_tile, cut_columns, joined_columns, static_map, static_reduce
from nkern.cuda.templates.dequant import load_row_factors, moved_weights
from nkern.cuda.templates.epilogue import finish
from nkern.cuda.templates.pipeline import await_empty, await_full, full, next_turn, open_pipeline, release
from nkern.cuda.templates.scheduler import work_tile
from nkern.cuda.templates.staging import fetch_factors, put_factors, start_copy

_PRODUCER_WARPS = WARPGROUP // WARP
_PRODUCER_BARRIER = 1
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 72, 216
_CHUNK_VEC = CHUNK_ROWS // 4


@cuda.jit(device=True, forceinline=True)
def run_quantized_sm90(
    scheduler: TileScheduler, staging: Staging, rest: tuple[Pipeline, WarpgroupTiling, Any, Epilogue]
) -> None:
    pipeline, tiling, x_map, epilogue = rest
    open_pipeline(pipeline, tiling.consumer_warps)
    sync_block()
    if warp_index() < _PRODUCER_WARPS:
        if tiling.lends_registers:
            give_registers(_PRODUCER_REGISTERS)
        _producer(scheduler, staging, pipeline, tiling, x_map)
    else:
        if tiling.lends_registers:
            take_registers(_CONSUMER_REGISTERS)
        _consumer(scheduler, staging, pipeline, tiling, epilogue)


@cuda.jit(device=True, forceinline=True)
def _producer(
    scheduler: TileScheduler, staging: Staging, pipeline: Pipeline, tiling: WarpgroupTiling, x_map: Any
) -> None:
    number, turn, leads = block_index(), Turn(0, 0), warp_index() == 0
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        k, factors = work.start, fetch_factors(staging, work.column, work.start)
        while k < work.stop:
            memory, mbarrier = await_empty(pipeline, turn), full(pipeline, turn.stage)
            static_map(start_copy, staging.copies, (work.column, k, memory))
            cp_async_arrive(mbarrier)
            put_factors(staging, factors, memory)
            factors = fetch_factors(staging, work.column, k + staging.span)
            barrier_sync(_PRODUCER_BARRIER, WARPGROUP)  # One arrival then speaks for them all.
            if leads and elect_one():
                mbarrier_expect_tx(mbarrier, staging.span // BOX * tiling.box_bytes)
                for box in range(staging.span // BOX):
                    target = memory + box * tiling.box_bytes
                    tma_load(target, mbarrier, tensor_map(x_map), k + box * BOX, work.row, 0, 0)
            k, turn = k + staging.span, next_turn(pipeline, turn)
        number += tiling.blocks


@cuda.jit(device=True, forceinline=True)
def _consumer(
    scheduler: TileScheduler, staging: Staging, pipeline: Pipeline, tiling: WarpgroupTiling, epilogue: Epilogue
) -> None:
    number, turn, last = block_index(), Turn(0, 0), 0
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        sums, k = blank(tiling.sums), work.start
        row_factors = load_row_factors(staging.source, placed(tiling.columns, work.column))
        while k < work.stop:
            stage = await_full(pipeline, turn), staging.staged, row_factors
            sums = static_reduce(_multiply, tiling.steps, sums, (tiling, stage, pipeline, last, k > work.start))
            k, last, turn = k + staging.span, turn.stage, next_turn(pipeline, turn)
        sums = wgmma_wait(sums) * tiling.one
        release(pipeline, last)
        static_reduce(_finish_chunk, cut_columns(sums, _CHUNK_VEC), work.row, (epilogue, work, tiling))
        number += tiling.blocks


@cuda.jit(device=True, forceinline=True)
def _multiply(
    k: int, sums: Tile, tiling: WarpgroupTiling, stage: Any, pipeline: Pipeline, last: int, holds_last: bool
) -> Tile:
    """The next step's weights are decoded while these are multiplied, so a stage must have at least two."""
    weights = joined_columns(static_map(_piece, tiling.pieces, (k, tiling, stage)))
    sums = wgmma(sums, weights, stage[0] + k // BOX * tiling.box_bytes + k % BOX * 2, tiling.kind)
    wgmma_wait_previous()
    if k == 0 and holds_last:
        release(pipeline, last)
    return sums


@cuda.jit(device=True, forceinline=True)
def _piece(skipped: int, step: int, tiling: WarpgroupTiling, stage: Any) -> Tile:
    memory, staged, row_factors = stage
    n, k = placed(tiling.columns, 0), Place(placed(tiling.ks, 0).first, as_tile(step + skipped))
    return paired(staged.decoder(moved_weights(staged, memory), row_factors, n, k), tiling.kind)


@cuda.jit(device=True, forceinline=True)
def _finish_chunk(sums: Tile, row: int, epilogue: Epilogue, work: WorkTile, tiling: WarpgroupTiling) -> int:
    finish(epilogue, work, sums, placed(tiling.layout.rows, row), placed(tiling.layout.columns, work.column))
    return row + CHUNK_ROWS
