"""Hopper's warp-specialised GEMM for 16-bit operands. A producer has TMA fill a pipeline, and consumer warpgroups
multiply them where they lie. A block stays for many work tiles, so that the pipeline fills while it finishes the last.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.matmul import CHUNK_COLUMNS, Epilogue, Factor, Outlet, Residency, TileScheduler, WorkTile
from nkern.cuda.params.mma import BOX, BOX_BYTES, LINE_BYTES, WARPGROUP, Pipeline, Turn
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.hopper import (
    elect_one,
    prefetch_tensor_map,
    tensor_map,
    tma_load,
    tma_prefetch,
    wgmma,
    wgmma_wait,
    wgmma_wait_previous,
)
from nkern.cuda.primitives.layout import placed
from nkern.cuda.primitives.mma import blank
from nkern.cuda.primitives.threads import block_index, pdl_wait, sync_block, warp_index
from nkern.cuda.primitives.tile import cut, static_reduce
from nkern.cuda.templates.epilogue import finish
from nkern.cuda.templates.outlet import close_outlet, fetch_residual
from nkern.cuda.templates.pipeline import acquire, await_full, full, next_turn, open_pipeline, release
from nkern.cuda.templates.scheduler import work_tile

_CHUNK_VECTORS = CHUNK_COLUMNS // 4


@cuda.jit(device=True, forceinline=True)
def run_gemm_sm90(
    scheduler: TileScheduler, pipeline: Pipeline, residency: Residency, x: Factor, weight: Factor, kind: Any,
    shape: Any, layout: ThreadLayout, epilogue: Epilogue, outlet: Outlet | None, deliver: Any,
) -> None:  # fmt: skip
    consumer_warps = residency.warpgroups * WARPGROUP // WARP
    open_pipeline(pipeline, consumer_warps)
    if warp_index() == consumer_warps and elect_one():
        _fetch_early(scheduler, residency.early_k, x, weight, outlet)
    sync_block()
    pdl_wait()
    if warp_index() < consumer_warps:
        _consumer(scheduler, pipeline, residency.blocks, x, weight, kind, shape, layout, epilogue, outlet, deliver)
    elif elect_one():
        _producer(scheduler, pipeline, residency.blocks, x, weight, outlet)


@cuda.jit(device=True, forceinline=True)
def _fetch_early(scheduler: TileScheduler, early_k: int, x: Factor, weight: Factor, outlet: Outlet | None) -> None:
    """The tensor maps, and the start of the block's first weights, while earlier kernels finish."""
    prefetch_tensor_map(tensor_map(x.tma.map))
    if outlet is not None:
        prefetch_tensor_map(tensor_map(outlet.y.tma.map))
    work = work_tile(scheduler, block_index())
    for k in range(work.start, min(work.stop, work.start + early_k), BOX):
        for box in range(weight.tma.boxes):
            tma_prefetch(*_box(weight, work, work.column, box, k))


@cuda.jit(device=True, forceinline=True)
def _producer(
    scheduler: TileScheduler, pipeline: Pipeline, blocks: int, x: Factor, weight: Factor, outlet: Outlet | None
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
            turn = fetch_residual(outlet.residual, pipeline, turn, work)
        number += blocks


@cuda.jit(device=True, forceinline=True)
def _copy(factor: Factor, memory: int, mbarrier: int, work: WorkTile, row: int, k: int) -> None:
    for box in range(factor.tma.boxes):
        address, inner, outer, head, batch = _box(factor, work, row, box, k)
        tma_load(memory + factor.tma.offset + box * BOX_BYTES, mbarrier, address, inner, outer, head, batch)


@cuda.jit(device=True, forceinline=True)
def _box(factor: Factor, work: WorkTile, row: int, box: int, k: int) -> tuple[int, int, int, int, int]:
    """Its tensor map and its coordinates."""
    tma, first = factor.tma, min(row, factor.last_row) + box * BOX
    inner, outer = (first, k) if tma.transposed else (k, first)
    return tensor_map(tma.map), inner, outer, work.head * tma.heads, work.batch * tma.batches


@cuda.jit(device=True, forceinline=True)
def _offset(factor: Factor, row: int) -> int:
    """In a stage, of the tile that starts at `row`."""
    return factor.tma.offset + max(row - factor.last_row, 0) * LINE_BYTES


@cuda.jit(device=True, forceinline=True)
def _consumer(
    scheduler: TileScheduler, pipeline: Pipeline, blocks: int, x: Factor, weight: Factor, kind: Any, shape: Any,
    layout: ThreadLayout, epilogue: Epilogue, outlet: Outlet | None, deliver: Any,
) -> None:  # fmt: skip
    number, turn, last = block_index(), Turn(0, 0), 0
    own_box = warp_index() * WARP // WARPGROUP * BOX_BYTES
    while number < scheduler.count:
        work = work_tile(scheduler, number)
        sums, x_offset, weight_offset = blank(shape), _offset(x, work.row) + own_box, _offset(weight, work.column)
        for k in range(work.start, work.stop, BOX):
            memory = await_full(pipeline, turn)
            sums = wgmma(sums, memory + x_offset, memory + weight_offset, kind)
            wgmma_wait_previous()
            if k > work.start:
                release(pipeline, last)
            last, turn = turn.stage, next_turn(pipeline, turn)
        sums = wgmma_wait(sums)
        release(pipeline, last)
        turn = deliver(sums, outlet, epilogue, layout, pipeline, turn, work)
        number += blocks
    if outlet is not None:
        close_outlet()


@cuda.jit(device=True, forceinline=True)
def store_directly(
    sums: Tile, _: None, epilogue: Epilogue, layout: ThreadLayout, pipeline: Pipeline, turn: Turn, work: WorkTile
) -> Turn:
    static_reduce(_finish_chunk, cut(sums, _CHUNK_VECTORS), work.column, (epilogue, work, layout))
    return turn


@cuda.jit(device=True, forceinline=True)
def _finish_chunk(sums: Tile, column: int, epilogue: Epilogue, work: WorkTile, layout: ThreadLayout) -> int:
    finish(epilogue, work, sums, placed(layout.rows, work.row), placed(layout.columns, column))
    return column + CHUNK_COLUMNS
