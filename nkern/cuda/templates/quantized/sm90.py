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
    mbarrier_arrive,
    take_registers,
    wgmma,
    wgmma_wait,
    wgmma_wait_previous,
)
from nkern.cuda.primitives.layout import placed
from nkern.cuda.primitives.mma import blank, paired
from nkern.cuda.primitives.threads import (
    block_index,
    pdl_launch_dependents,
    pdl_wait,
    sync_block,
    thread_index,
    warp_index,
)
from nkern.cuda.primitives.tile import (
    as_tile,
    cut,
    cut_columns,
    joined,
    joined_columns,
    static_map,
    static_reduce,
    transposed,
    where,
)
from nkern.cuda.templates.dequant import load_row_factors, moved_weights
from nkern.cuda.templates.epilogue import finish, finish_shares, leave_shares
from nkern.cuda.templates.pipeline import await_empty, await_full, full, next_turn, open_pipeline, release
from nkern.cuda.templates.quantized.staging import (
    fetch_factors,
    prefetch_boxes,
    prefetch_factors,
    prefetch_map,
    put_factors,
    start_copies,
    start_tma_copy,
)
from nkern.cuda.templates.quantized.warps import multiply_stage, start_sums
from nkern.cuda.templates.scheduler import work_tile

_CONSUMER_BARRIER = 1
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 72, 216
_CHUNK_VEC = CHUNK_ROWS // 4

Pipelines = tuple[Pipeline, ...]
"""If there are two, they have the same stages, and the second's mbarriers are for the `x` in them."""


@cuda.jit(device=True, forceinline=True)
def run_sm90(
    scheduler: TileScheduler, staging: Staging, pipelines: Pipelines, tiling: Any, epilogue: Epilogue, roles: Roles
) -> None:
    """It waits for the stream's earlier kernels itself, as late as it can."""
    consumers = tiling.threads // WARP
    if warp_index() == consumers and elect_one():
        static_map(prefetch_map, staging.tma_copies, ())
    static_map(open_pipeline, pipelines, (consumers,))
    sync_block()
    if warp_index() < consumers:
        if roles.lends_registers:
            take_registers(_CONSUMER_REGISTERS)
        _consumer(scheduler, staging, pipelines, tiling, epilogue, roles)
    else:
        if roles.lends_registers:
            give_registers(_PRODUCER_REGISTERS)
        _producer(scheduler, staging, pipelines, roles, consumers)


@cuda.jit(device=True, forceinline=True)
def _producer(scheduler: TileScheduler, staging: Staging, pipelines: Pipelines, roles: Roles, leader: int) -> None:
    """Its warps share each stage: one alone would hold up the consumers that have the same scheduler."""
    number, turn, leads = block_index(), Turn(0, 0), warp_index() == leader
    first = work_tile(scheduler, number)
    static_map(prefetch_factors, staging.source.factors, (staging, first))
    if leads and elect_one():
        static_map(prefetch_boxes, staging.tma_copies, (first, roles.early_k))
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        pdl_wait()
        k = work.start
        while k < work.stop:
            _fill(staging, pipelines, turn, work, k, leads)
            k, turn = k + staging.span, next_turn(pipelines[0], turn)
        number += roles.blocks
    pdl_launch_dependents()  # What later kernels fetch early then queues behind the last loads, and delays none.


@cuda.jit(device=True, forceinline=True)
def _fill(staging: Staging, pipelines: Pipelines, turn: Turn, work: WorkTile, k: int, leads: bool) -> None:
    """From one thread the stages arrive in order, and the first is multiplied while the others are on their way."""
    factors = fetch_factors(staging, work.column, k)
    memory, mbarrier = await_empty(pipelines[0], turn), full(pipelines[0], turn.stage)
    if leads and elect_one():
        if len(pipelines) == 1:
            start_tma_copy(staging.tma_copies[0], work, k, staging.span, memory, mbarrier)
        static_map(start_tma_copy, staging.tma_copies[1:], (work, k, staging.span, memory, mbarrier))
    if len(staging.copies):
        start_copies(staging, work, k, memory)
        cp_async_arrive(mbarrier)
    put_factors(staging, factors, memory)
    mbarrier_arrive(mbarrier)
    if len(pipelines) > 1 and leads:
        await_empty(pipelines[-1], turn)
        if elect_one():
            start_tma_copy(staging.tma_copies[0], work, k, staging.span, memory, full(pipelines[-1], turn.stage))


@cuda.jit(device=True, forceinline=True)
def _consumer(
    scheduler: TileScheduler, staging: Staging, pipelines: Pipelines, tiling: Any, epilogue: Epilogue, roles: Roles
) -> None:
    if roles.has_table:
        fill_level_table(warp_index(), tiling.threads // WARP, staging.source.coding.spec, tiling.kind)
        barrier_sync(_CONSUMER_BARRIER, tiling.threads)
    number, turn = block_index(), Turn(0, 0)
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        pdl_wait()
        turn = roles.consumer(scheduler, staging, pipelines, tiling, epilogue, work, turn)
        number += roles.blocks


@cuda.jit(device=True, forceinline=True)
def on_warps(
    scheduler: TileScheduler, staging: Staging, pipelines: Pipelines, tiling: WarpTiling, epilogue: Epilogue,
    work: WorkTile, turn: Turn,
) -> Turn:  # fmt: skip
    sums, k, pipeline = start_sums(tiling), work.start, pipelines[0]
    row_factors = load_row_factors(staging.source, placed(tiling.columns, work.column))
    while k < work.stop:
        sums = multiply_stage(sums, tiling, staging.staged, row_factors, await_full(pipeline, turn))
        release(pipeline, turn.stage)
        k, turn = k + staging.span, next_turn(pipeline, turn)
    barrier_sync(_CONSUMER_BARRIER, tiling.threads)  # The last work tile's shares may still be in use.
    leave_shares(tiling.shares, tiling.settle(sums, tiling, row_factors))
    barrier_sync(_CONSUMER_BARRIER, tiling.threads)
    finish_shares(scheduler, tiling.shares, epilogue, work)
    return turn


@cuda.jit(device=True, forceinline=True)
def on_warpgroups(
    scheduler: TileScheduler, staging: Staging, pipelines: Pipelines, tiling: WarpgroupTiling, epilogue: Epilogue,
    work: WorkTile, turn: Turn,
) -> Turn:  # fmt: skip
    sums, k, last = blank(tiling.sums), work.start, 0
    row_factors = load_row_factors(staging.source, _weight_rows(tiling, work.column))
    while k < work.stop:
        memory = await_full(pipelines[0], turn)
        stage = memory, moved_weights(staging.staged, memory), row_factors
        if len(tiling.steps) == 1:
            sums = _only_step(sums, tiling, stage, pipelines, turn)
        else:
            sums = static_reduce(_step, tiling.steps, sums, (tiling, stage, pipelines[0], last, k > work.start))
        k, last, turn = k + staging.span, turn.stage, next_turn(pipelines[0], turn)
    sums = wgmma_wait(sums)
    if len(tiling.steps) > 1:
        release(pipelines[0], last)
    static_reduce(_finish_chunk, cut_columns(sums, _CHUNK_VEC), work.row, (epilogue, work, tiling))
    return turn


@cuda.jit(device=True, forceinline=True)
def _only_step(sums: Tile, tiling: WarpgroupTiling, stage: Any, pipelines: Pipelines, turn: Turn) -> Tile:
    """One warpgroup decodes while the other multiplies. There may be room for only two stages, so each half of one is
    freed as soon as it can be, and awaited as late."""
    weights = _decoded(0, tiling, stage)
    release(pipelines[0], turn.stage)
    await_full(pipelines[-1], turn)
    sums = wgmma_wait(wgmma(sums, weights, stage[0], tiling.kind))
    release(pipelines[-1], turn.stage)
    return sums


@cuda.jit(device=True, forceinline=True)
def _step(k: int, sums: Tile, tiling: WarpgroupTiling, stage: Any, pipeline: Pipeline, last: int, holds: bool) -> Tile:
    """The next step is decoded in other registers while this one is multiplied."""
    sums = wgmma(sums, _decoded(k, tiling, stage), stage[0] + k // BOX * tiling.box_bytes + k % BOX * 2, tiling.kind)
    wgmma_wait_previous()
    if k == 0 and holds:
        release(pipeline, last)
    return sums


@cuda.jit(device=True, forceinline=True)
def _decoded(k: int, tiling: WarpgroupTiling, stage: Any) -> Tile:
    return joined_columns(static_map(_piece, tiling.pieces, (k, tiling, stage)))


@cuda.jit(device=True, forceinline=True)
def _piece(skipped: int, step: int, tiling: WarpgroupTiling, stage: Any) -> Tile:
    (_, weights, row_factors), k = stage, Place(placed(tiling.ks, 0).first, as_tile(step + skipped))
    return paired(weights.decoder(weights, row_factors, _weight_rows(tiling, 0), k), tiling.kind)


@cuda.jit(device=True, forceinline=True)
def _weight_rows(tiling: WarpgroupTiling, column: int) -> Place:
    """Rows that are eight apart lie in the same banks, so half of a warp takes its two in the other order."""
    own = placed(tiling.columns, column)
    return Place(own.first, own.steps ^ _is_swapped())


@cuda.jit(device=True, forceinline=True)
def _is_swapped() -> int:
    return thread_index() // (WARP // 2) % 2


@cuda.jit(device=True, forceinline=True)
def _finish_chunk(sums: Tile, row: int, epilogue: Epilogue, work: WorkTile, tiling: WarpgroupTiling) -> int:
    rows, columns = placed(tiling.layout.rows, row), placed(tiling.layout.columns, work.column)
    # Without this choice between them, the assembler would round sums for lone 16-bit stores before the wait.
    first, second = cut(sums, 1)
    sums = where(as_tile(_is_swapped()) > 0, joined((second, first)), sums)
    finish(epilogue, work, transposed(sums), rows, columns)
    return row + CHUNK_ROWS
