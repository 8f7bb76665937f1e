"""Hopper's warp-specialised GEMM for 16-bit operands. A producer has TMA fill a pipeline, and consumer warpgroups
multiply them where they lie. A block stays for many work tiles, so that the pipeline fills while it finishes the last.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import MBARRIER_BYTES, WARP
from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.matmul import (
    BOX,
    BOX_BYTES,
    CHUNK_COLUMNS,
    WARPGROUP,
    Epilogue,
    Pipeline,
    TileScheduler,
    TmaOperand,
    WorkTile,
)
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.hopper import (
    elect_one,
    fence_proxy_async,
    mbarrier_arrive,
    tensor_maps,
    tma_load,
    tma_prefetch,
    wgmma,
    wgmma_wait,
    wgmma_wait_previous,
)
from nkern.cuda.primitives.layout import placed
from nkern.cuda.primitives.mma import blank
from nkern.cuda.primitives.threads import (
    block_index,
    mbarrier_expect_tx,
    mbarrier_init,
    mbarrier_wait,
    shared_memory,
    sync_block,
    thread_index,
    warp_index,
)
from nkern.cuda.primitives.tile import cut, static_reduce
from nkern.cuda.templates.epilogue import fetch_residual, finish
from nkern.cuda.templates.scheduler import work_tile

_CHUNK_VECTORS = CHUNK_COLUMNS // 4


@cuda.jit(device=True, forceinline=True)
def run_gemm_sm90(
    scheduler: TileScheduler,
    pipeline: Pipeline,
    x: TmaOperand,
    weight: TmaOperand,
    kind: Any,
    shape: Any,
    layout: ThreadLayout,
    epilogue: Epilogue,
) -> None:
    if thread_index() < pipeline.stages:
        mbarrier_init(_full(pipeline, thread_index()), 1)
        mbarrier_init(_empty(pipeline, thread_index()), pipeline.warpgroups * WARPGROUP // WARP)
        fence_proxy_async()
    sync_block()
    if warp_index() < pipeline.warpgroups * WARPGROUP // WARP:
        _consumer(scheduler, pipeline, weight.offset, kind, shape, layout, epilogue)
    elif elect_one():
        _producer(scheduler, pipeline, x, weight)


@cuda.jit(device=True, forceinline=True)
def fetch_early(
    scheduler: TileScheduler,
    pipeline: Pipeline,
    x: TmaOperand,
    weight: TmaOperand,
    kind: Any,
    shape: Any,
    layout: Any,
    epilogue: Any,
) -> None:
    """The start of the block's first weights."""
    if warp_index() == 0 and elect_one():
        work = work_tile(scheduler, block_index())
        for k in range(work.start, min(work.stop, work.start + pipeline.early_k), BOX):
            for box in range(weight.boxes):
                tma_prefetch(*_box(weight, work, work.column + box * BOX, k))


@cuda.jit(device=True, forceinline=True)
def _producer(scheduler: TileScheduler, pipeline: Pipeline, x: TmaOperand, weight: TmaOperand) -> None:
    number, stage, phase = block_index(), 0, 0
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        for k in range(work.start, work.stop, BOX):
            mbarrier_wait(_empty(pipeline, stage), phase ^ 1)
            mbarrier_expect_tx(_full(pipeline, stage), pipeline.stage_bytes)
            _copy(x, pipeline, stage, work, work.row, k)
            _copy(weight, pipeline, stage, work, work.column, k)
            stage, phase = _next(pipeline, stage, phase)
        number += pipeline.blocks


@cuda.jit(device=True, forceinline=True)
def _copy(tma: TmaOperand, pipeline: Pipeline, stage: int, work: WorkTile, row: int, k: int) -> None:
    for box in range(tma.boxes):
        target = _memory(pipeline, stage) + tma.offset + box * BOX_BYTES
        tensor_map, inner, outer, head, batch = _box(tma, work, row + box * BOX, k)
        tma_load(target, _full(pipeline, stage), tensor_map, inner, outer, head, batch)


@cuda.jit(device=True, forceinline=True)
def _box(tma: TmaOperand, work: WorkTile, row: int, k: int) -> tuple[int, int, int, int, int]:
    """Its tensor map and its coordinates."""
    inner, outer = (row, k) if tma.transposed else (k, row)
    return tensor_maps() + tma.map, inner, outer, work.head * tma.heads, work.batch * tma.batches


@cuda.jit(device=True, forceinline=True)
def _consumer(
    scheduler: TileScheduler,
    pipeline: Pipeline,
    weight_offset: int,
    kind: Any,
    shape: Any,
    layout: ThreadLayout,
    epilogue: Epilogue,
) -> None:
    number, stage, phase, last = block_index(), 0, 0, 0
    x_offset, leads = warp_index() * WARP // WARPGROUP * BOX_BYTES, thread_index() % WARP == 0
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        fetch_residual(epilogue, scheduler, work)
        sums = blank(shape)
        for k in range(work.start, work.stop, BOX):
            mbarrier_wait(_full(pipeline, stage), phase)
            sums = wgmma(sums, _memory(pipeline, stage) + x_offset, _memory(pipeline, stage) + weight_offset, kind)
            wgmma_wait_previous()
            if leads and k > work.start:
                mbarrier_arrive(_empty(pipeline, last))
            last = stage
            stage, phase = _next(pipeline, stage, phase)
        sums = wgmma_wait(sums)
        if leads:
            mbarrier_arrive(_empty(pipeline, last))
        static_reduce(_finish_chunk, cut(sums, _CHUNK_VECTORS), work.column, (epilogue, work, layout))
        number += pipeline.blocks


@cuda.jit(device=True, forceinline=True)
def _finish_chunk(sums: Tile, column: int, epilogue: Epilogue, work: WorkTile, layout: ThreadLayout) -> int:
    finish(epilogue, work, sums, placed(layout.rows, work.row), placed(layout.columns, column))
    return column + CHUNK_COLUMNS


@cuda.jit(device=True, forceinline=True)
def _next(pipeline: Pipeline, stage: int, phase: int) -> tuple[int, int]:
    return (stage + 1, phase) if stage + 1 < pipeline.stages else (0, phase ^ 1)


@cuda.jit(device=True, forceinline=True)
def _memory(pipeline: Pipeline, stage: int) -> int:
    return shared_memory() + stage * pipeline.stage_bytes


@cuda.jit(device=True, forceinline=True)
def _full(pipeline: Pipeline, stage: int) -> int:
    return _memory(pipeline, pipeline.stages) + 2 * MBARRIER_BYTES * stage


@cuda.jit(device=True, forceinline=True)
def _empty(pipeline: Pipeline, stage: int) -> int:
    return _full(pipeline, stage) + MBARRIER_BYTES
