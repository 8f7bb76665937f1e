"""The epilogue of Hopper's GEMM where TMA can write `y`, a box at a time. No warp waits for another."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.matmul import WARP_BOXES, WARP_ROWS, Epilogue, Outlet, WorkTile
from nkern.cuda.params.mma import BOX, LINE_BYTES, Pipeline, TmaOperand, Turn
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.hopper import (
    elect_one,
    fence_proxy_async,
    load_box,
    store_box,
    tensor_map,
    tma_load,
    tma_store,
    tma_store_wait,
)
from nkern.cuda.primitives.layout import over
from nkern.cuda.primitives.memory import load_or
from nkern.cuda.primitives.threads import mbarrier_expect_tx, shared_memory, sync_warp, warp_index
from nkern.cuda.primitives.tile import cut, static_map, static_reduce
from nkern.cuda.templates.pipeline import await_empty, await_full, full, next_turn, release
from nkern.cuda.templates.scheduler import selected

_BOX_VECTORS = BOX // 4
_WARP_BYTES = WARP_ROWS * LINE_BYTES


@cuda.jit(device=True, forceinline=True)
def fetch_residual(residual: TmaOperand | None, outlet: Outlet, pipeline: Pipeline, turn: Turn, work: WorkTile) -> Turn:
    """The producer's part."""
    if residual is not None:
        for box in range(residual.boxes):
            memory, mbarrier = await_empty(pipeline, turn), full(pipeline, turn.stage)
            mbarrier_expect_tx(mbarrier, outlet.residual_bytes)
            column, head, batch = work.column + box * BOX, work.head * residual.heads, work.batch * residual.batches
            tma_load(memory, mbarrier, tensor_map(residual.map), column, work.row, head, batch)
            turn = next_turn(pipeline, turn)
    return turn


@cuda.jit(device=True, forceinline=True)
def send(
    sums: Tile, outlet: Outlet, epilogue: Epilogue, layout: ThreadLayout, kind: Any, pipeline: Pipeline, turn: Turn,
    work: WorkTile,
) -> Turn:  # fmt: skip
    given = outlet, epilogue, layout, kind, pipeline, work
    return static_reduce(_send_box, cut(sums, _BOX_VECTORS), (0, turn), given)[1]


@cuda.jit(device=True, forceinline=True)
def close_outlet() -> None:
    """Shared memory must outlast TMA's reading of it."""
    if elect_one():
        tma_store_wait(0)


@cuda.jit(device=True, forceinline=True)
def _send_box(
    sums: Tile, state: tuple[int, Turn], outlet: Outlet, epilogue: Epilogue, layout: ThreadLayout, kind: Any,
    pipeline: Pipeline, work: WorkTile,
) -> tuple[int, Turn]:  # fmt: skip
    (box, turn), y = state, outlet.y
    column = work.column + box * BOX
    memory = shared_memory() + (warp_index() * WARP_BOXES + box % WARP_BOXES) * _WARP_BYTES
    biases = static_map(selected, epilogue.matrices[:1], (work,))
    results = epilogue.activation(sums + load_or(static_map(over, biases, (layout, work.row, column))[0], -0.0))
    results, turn = _with_residual(outlet.residual, results, kind, pipeline, turn)
    if elect_one():
        if box == 0:
            tma_store_wait(0)
        else:
            tma_store_wait(WARP_BOXES - 1)
    sync_warp()
    store_box(memory, results, kind)
    fence_proxy_async()
    sync_warp()
    row, head, batch = work.row + WARP_ROWS * warp_index(), work.head * y.heads, work.batch * y.batches
    if elect_one():
        tma_store(memory, tensor_map(y.map), column, row, head, batch)
    return box + 1, turn


@cuda.jit(device=True, forceinline=True)
def _with_residual(
    residual: TmaOperand | None, results: Tile, kind: Any, pipeline: Pipeline, turn: Turn
) -> tuple[Tile, Turn]:
    if residual is None:
        return results, turn
    results += load_box(await_full(pipeline, turn) + warp_index() * _WARP_BYTES, results, kind)
    sync_warp()
    release(pipeline, turn.stage)
    return results, next_turn(pipeline, turn)
