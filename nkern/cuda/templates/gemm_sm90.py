"""Hopper's warp-specialised GEMM for 16-bit operands. A producer has TMA fill a pipeline, and consumer warpgroups
multiply them where they lie. A block stays for many work tiles, so that the pipeline fills while it finishes the last.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.matmul import CHUNK_COLUMNS, Epilogue, Outlet, Residency, TileScheduler, WorkTile
from nkern.cuda.params.mma import BOX, BOX_BYTES, WARPGROUP, Pipeline, TmaOperand, Turn
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.hopper import (
    elect_one,
    tensor_map,
    tma_load,
    tma_prefetch,
    wgmma,
    wgmma_wait,
    wgmma_wait_previous,
)
from nkern.cuda.primitives.layout import placed
from nkern.cuda.primitives.mma import blank
from nkern.cuda.primitives.threads import block_index, sync_block, warp_index
from nkern.cuda.primitives.tile import cut, static_reduce
from nkern.cuda.templates.epilogue import finish
from nkern.cuda.templates.outlet import close_outlet, fetch_residual
from nkern.cuda.templates.pipeline import acquire, await_full, full, next_turn, open_pipeline, release
from nkern.cuda.templates.scheduler import work_tile

_CHUNK_VECTORS = CHUNK_COLUMNS // 4


@cuda.jit(device=True, forceinline=True)
def run_gemm_sm90(
    scheduler: TileScheduler, pipeline: Pipeline, residency: Residency, x: TmaOperand, weight: TmaOperand, kind: Any,
    shape: Any, layout: ThreadLayout, epilogue: Epilogue, outlet: Outlet | None, deliver: Any,
) -> None:  # fmt: skip
    consumer_warps = residency.warpgroups * WARPGROUP // WARP
    open_pipeline(pipeline, consumer_warps)
    sync_block()
    if warp_index() < consumer_warps:
        _consumer(scheduler, pipeline, residency.blocks, weight.offset, kind, shape, layout, epilogue, outlet, deliver)
    elif elect_one():
        _producer(scheduler, pipeline, residency.blocks, x, weight, outlet)


@cuda.jit(device=True, forceinline=True)
def fetch_early(
    scheduler: TileScheduler, pipeline: Pipeline, residency: Residency, x: TmaOperand, weight: TmaOperand, kind: Any,
    shape: Any, layout: Any, epilogue: Any, outlet: Any, deliver: Any,
) -> None:  # fmt: skip
    """The start of the block's first weights."""
    if warp_index() == 0 and elect_one():
        work = work_tile(scheduler, block_index())
        for k in range(work.start, min(work.stop, work.start + residency.early_k), BOX):
            for box in range(weight.boxes):
                tma_prefetch(*_box(weight, work, work.column + box * BOX, k))


@cuda.jit(device=True, forceinline=True)
def _producer(
    scheduler: TileScheduler, pipeline: Pipeline, blocks: int, x: TmaOperand, weight: TmaOperand, outlet: Outlet | None
) -> None:
    number, turn = block_index(), Turn(0, 0)
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        for k in range(work.start, work.stop, BOX):
            memory = acquire(pipeline, turn)
            _copy(x, memory, full(pipeline, turn.stage), work, work.row, k)
            _copy(weight, memory, full(pipeline, turn.stage), work, work.column, k)
            turn = next_turn(pipeline, turn)
        if outlet is not None:
            turn = fetch_residual(outlet.residual, outlet, pipeline, turn, work)
        number += blocks


@cuda.jit(device=True, forceinline=True)
def _copy(tma: TmaOperand, memory: int, mbarrier: int, work: WorkTile, row: int, k: int) -> None:
    for box in range(tma.boxes):
        address, inner, outer, head, batch = _box(tma, work, row + box * BOX, k)
        tma_load(memory + tma.offset + box * BOX_BYTES, mbarrier, address, inner, outer, head, batch)


@cuda.jit(device=True, forceinline=True)
def _box(tma: TmaOperand, work: WorkTile, row: int, k: int) -> tuple[int, int, int, int, int]:
    """Its tensor map and its coordinates."""
    inner, outer = (row, k) if tma.transposed else (k, row)
    return tensor_map(tma.map), inner, outer, work.head * tma.heads, work.batch * tma.batches


@cuda.jit(device=True, forceinline=True)
def _consumer(
    scheduler: TileScheduler, pipeline: Pipeline, blocks: int, weight_offset: int, kind: Any, shape: Any,
    layout: ThreadLayout, epilogue: Epilogue, outlet: Outlet | None, deliver: Any,
) -> None:  # fmt: skip
    number, turn, last = block_index(), Turn(0, 0), 0
    x_offset = warp_index() * WARP // WARPGROUP * BOX_BYTES
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        sums = blank(shape)
        for k in range(work.start, work.stop, BOX):
            memory = await_full(pipeline, turn)
            sums = wgmma(sums, memory + x_offset, memory + weight_offset, kind)
            wgmma_wait_previous()
            if k > work.start:
                release(pipeline, last)
            last, turn = turn.stage, next_turn(pipeline, turn)
        sums = wgmma_wait(sums)
        release(pipeline, last)
        turn = deliver(sums, outlet, epilogue, layout, kind, pipeline, turn, work)
        number += blocks
    if outlet is not None:
        close_outlet()


@cuda.jit(device=True, forceinline=True)
def store_directly(
    sums: Tile, _: None, epilogue: Epilogue, layout: ThreadLayout, kind: Any, pipeline: Pipeline, turn: Turn,
    work: WorkTile,
) -> Turn:  # fmt: skip
    static_reduce(_finish_chunk, cut(sums, _CHUNK_VECTORS), work.column, (epilogue, work, layout))
    return turn


@cuda.jit(device=True, forceinline=True)
def _finish_chunk(sums: Tile, column: int, epilogue: Epilogue, work: WorkTile, layout: ThreadLayout) -> int:
    finish(epilogue, work, sums, placed(layout.rows, work.row), placed(layout.columns, column))
    return column + CHUNK_COLUMNS
