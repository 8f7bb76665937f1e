"""Hopper's product with a quantised weight. Producer warps fill a pipeline, and consumers decode in registers.

With few rows the consumers are warps that use `mma.sync` and share K. With many they are warpgroups, and the product is
the transposed one, as `wgmma` takes only its left operand from registers.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Place
from nkern.cuda.params.matmul import Epilogue, TileScheduler, WorkTile
from nkern.cuda.params.mma import BOX, Pipeline, Turn
from nkern.cuda.params.quantized import CHUNK_ROWS, Roles, Staging, WarpgroupTiling, WarpTiling
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.codes import fill_level_table
from nkern.cuda.primitives.hopper import (
    barrier_sync,
    cp_async_arrive,
    elect_one,
    give_registers,
    take_registers,
    wgmma,
    wgmma_wait,
    wgmma_wait_previous,
)
from nkern.cuda.primitives.layout import placed
from nkern.cuda.primitives.mma import blank, paired
from nkern.cuda.primitives.threads import block_index, mbarrier_expect_tx, pdl_wait, sync_block, sync_warp, warp_index
from nkern.cuda.primitives.tile import as_tile, cut_columns, joined_columns, static_map, static_reduce, transposed
from nkern.cuda.templates.dequant import load_row_factors, moved_weights
from nkern.cuda.templates.epilogue import finish, finish_shares, leave_shares
from nkern.cuda.templates.pipeline import await_empty, await_full, full, next_turn, open_pipeline, release
from nkern.cuda.templates.quantized.staging import (
    fetch_factors,
    prefetch_map,
    prefetch_weights,
    put_factors,
    start_copies,
    start_tma_copy,
)
from nkern.cuda.templates.quantized.warps import multiply_stage, start_sums
from nkern.cuda.templates.scheduler import work_tile

_CONSUMER_BARRIER = 1
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 72, 216
_CHUNK_VEC = CHUNK_ROWS // 4


@cuda.jit(device=True, forceinline=True)
def run_sm90(
    scheduler: TileScheduler, staging: Staging, pipeline: Pipeline, tiling: Any, epilogue: Epilogue, roles: Roles
) -> None:
    """It waits for the stream's earlier kernels itself, as late as it can."""
    consumers, number, turn = tiling.threads // WARP, block_index(), Turn(0, 0)
    if warp_index() == consumers and elect_one():
        static_map(prefetch_map, staging.tma_copies, ())
    open_pipeline(pipeline, consumers)
    sync_block()
    if warp_index() < consumers:
        if roles.lends_registers:
            take_registers(_CONSUMER_REGISTERS)
        prefetch_weights(scheduler, staging, tiling.threads)
        if roles.has_table:
            fill_level_table(warp_index(), consumers, staging.source.coding.spec, tiling.kind)
            barrier_sync(_CONSUMER_BARRIER, tiling.threads)
        while number < scheduler.count:
            work = work_tile(scheduler, number)
            pdl_wait()
            turn = roles.consumer(scheduler, staging, pipeline, tiling, epilogue, work, turn)
            number += roles.blocks
    else:
        if roles.lends_registers:
            give_registers(_PRODUCER_REGISTERS)
        if warp_index() - consumers < roles.producers:
            _producer(scheduler, staging, pipeline, roles, warp_index() - consumers)


@cuda.jit(device=True, forceinline=True)
def _producer(scheduler: TileScheduler, staging: Staging, pipeline: Pipeline, roles: Roles, passes: int) -> None:
    """A warp waits for the factors of its stage, and so lets a few turns pass to the others."""
    number, turn = block_index(), Turn(0, 0)
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        k = work.start
        while k < work.stop:
            if passes == 0:
                _fill(staging, pipeline, turn, work, k)
                passes = roles.producers
            k, turn, passes = k + staging.span, next_turn(pipeline, turn), passes - 1
        number += roles.blocks


@cuda.jit(device=True, forceinline=True)
def _fill(staging: Staging, pipeline: Pipeline, turn: Turn, work: WorkTile, k: int) -> None:
    pdl_wait()
    factors = fetch_factors(staging, work.column, k)
    memory, mbarrier = await_empty(pipeline, turn), full(pipeline, turn.stage)
    if elect_one():
        static_map(start_tma_copy, staging.tma_copies, (work, k, staging.span, memory, mbarrier))
    if len(staging.copies):
        start_copies(staging, work, k, memory)
        cp_async_arrive(mbarrier)
    put_factors(staging, factors, memory)
    sync_warp()
    if elect_one():
        mbarrier_expect_tx(mbarrier, staging.tma_bytes)


@cuda.jit(device=True, forceinline=True)
def on_warps(
    scheduler: TileScheduler, staging: Staging, pipeline: Pipeline, tiling: WarpTiling, epilogue: Epilogue,
    work: WorkTile, turn: Turn,
) -> Turn:  # fmt: skip
    sums, k = start_sums(tiling), work.start
    row_factors = load_row_factors(staging.source, placed(tiling.columns, work.column))
    while k < work.stop:
        sums = multiply_stage(sums, tiling, staging.staged, row_factors, await_full(pipeline, turn))
        sync_warp()
        release(pipeline, turn.stage)
        k, turn = k + staging.span, next_turn(pipeline, turn)
    barrier_sync(_CONSUMER_BARRIER, tiling.threads)  # The last work tile's shares may still be in use.
    leave_shares(tiling.shares, tiling.settle(sums, tiling, row_factors))
    barrier_sync(_CONSUMER_BARRIER, tiling.threads)
    finish_shares(scheduler, tiling.shares, epilogue, work)
    return turn


@cuda.jit(device=True, forceinline=True)
def on_warpgroups(
    scheduler: TileScheduler, staging: Staging, pipeline: Pipeline, tiling: WarpgroupTiling, epilogue: Epilogue,
    work: WorkTile, turn: Turn,
) -> Turn:  # fmt: skip
    sums, k, last = blank(tiling.sums), work.start, 0
    row_factors = load_row_factors(staging.source, placed(tiling.columns, work.column))
    while k < work.stop:
        memory = await_full(pipeline, turn)
        stage = memory, moved_weights(staging.staged, memory), row_factors
        sums = static_reduce(_step, tiling.steps, sums, (tiling, stage, pipeline, last, k > work.start))
        if len(tiling.steps) == 1:
            release(pipeline, turn.stage)
        k, last, turn = k + staging.span, turn.stage, next_turn(pipeline, turn)
    sums = wgmma_wait(sums) * tiling.one
    if len(tiling.steps) > 1:
        release(pipeline, last)
    static_reduce(_finish_chunk, cut_columns(sums, _CHUNK_VEC), work.row, (epilogue, work, tiling))
    return turn


@cuda.jit(device=True, forceinline=True)
def _step(k: int, sums: Tile, tiling: WarpgroupTiling, stage: Any, pipeline: Pipeline, last: int, holds: bool) -> Tile:
    """The next step is decoded in other registers while this one is multiplied. If a stage has only one, the
    warpgroups take turns instead."""
    weights = joined_columns(static_map(_piece, tiling.pieces, (k, tiling, stage)))
    sums = wgmma(sums, weights, stage[0] + k // BOX * tiling.box_bytes + k % BOX * 2, tiling.kind)
    if len(tiling.steps) == 1:
        return wgmma_wait(sums)
    wgmma_wait_previous()
    if k == 0 and holds:
        release(pipeline, last)
    return sums


@cuda.jit(device=True, forceinline=True)
def _piece(skipped: int, step: int, tiling: WarpgroupTiling, stage: Any) -> Tile:
    (_, weights, row_factors), k = stage, Place(placed(tiling.ks, 0).first, as_tile(step + skipped))
    return paired(weights.decoder(weights, row_factors, placed(tiling.columns, 0), k), tiling.kind)


@cuda.jit(device=True, forceinline=True)
def _finish_chunk(sums: Tile, row: int, epilogue: Epilogue, work: WorkTile, tiling: WarpgroupTiling) -> int:
    rows, columns = placed(tiling.layout.rows, row), placed(tiling.layout.columns, work.column)
    finish(epilogue, work, transposed(sums), rows, columns)
    return row + CHUNK_ROWS
