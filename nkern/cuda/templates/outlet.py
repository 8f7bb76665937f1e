"""The epilogue of Hopper's GEMM where TMA can write `y`, a box at a time. No warp waits for another."""

from numba import cuda

from nkern.cuda.params.hardware import VECTOR_BYTES
from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.matmul import OUTLET_GROUPS, WARP_ROWS, Boxed, Epilogue, Outlet, WorkTile
from nkern.cuda.params.mma import Pipeline, Turn
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.hopper import (
    elect_one,
    fence_proxy_async,
    swizzle_of,
    tensor_map,
    tma_load,
    tma_store,
    tma_store_commit,
    tma_store_wait,
)
from nkern.cuda.primitives.layout import over, placed
from nkern.cuda.primitives.memory import itemsize
from nkern.cuda.primitives.threads import mbarrier_expect_tx, shared_memory, sync_warp, warp_index
from nkern.cuda.primitives.tile import as_tile, cut, static_map, static_reduce
from nkern.cuda.templates.epilogue import store_result
from nkern.cuda.templates.pipeline import await_empty, await_full, full, next_turn, release
from nkern.cuda.templates.scheduler import selected


@cuda.jit(device=True, forceinline=True)
def fetch_residual(residual: Boxed | None, pipeline: Pipeline, turn: Turn, work: WorkTile) -> Turn:
    """The producer's part."""
    if residual is not None:
        for first in range(0, residual.tma.boxes, residual.group):
            memory, mbarrier = await_empty(pipeline, turn), full(pipeline, turn.stage)
            count = min(residual.group, residual.tma.boxes - first)
            mbarrier_expect_tx(mbarrier, count * residual.box_bytes)
            for box in range(count):
                address, column, row, head, batch = _corner(residual, work, first + box, 0)
                tma_load(memory + box * residual.box_bytes, mbarrier, address, column, row, head, batch)
            turn = next_turn(pipeline, turn)
    return turn


@cuda.jit(device=True, forceinline=True)
def send(
    sums: Tile, outlet: Outlet, epilogue: Epilogue, layout: ThreadLayout, pipeline: Pipeline, turn: Turn, work: WorkTile
) -> Turn:
    if elect_one():
        tma_store_wait(0)
    given = outlet.y, outlet.residual, epilogue, layout, pipeline, work
    return static_reduce(_send_box, cut(sums, outlet.box_vectors), (0, turn), given)[1]


@cuda.jit(device=True, forceinline=True)
def close_outlet() -> None:
    """Shared memory must outlast TMA's reading of it."""
    if elect_one():
        tma_store_wait(0)


@cuda.jit(device=True, forceinline=True)
def _send_box(
    sums: Tile, state: tuple[int, Turn], y: Boxed, residual: Boxed | None, epilogue: Epilogue, layout: ThreadLayout,
    pipeline: Pipeline, work: WorkTile,
) -> tuple[int, Turn]:  # fmt: skip
    box, turn = state
    if box % y.group == 0:
        if box >= OUTLET_GROUPS * y.group and elect_one():
            tma_store_wait(OUTLET_GROUPS - 1)
        sync_warp()
    column = work.column + box * y.line_bytes // itemsize(y.spec)
    bias = static_map(over, static_map(selected, epilogue.matrices[:1], (work,)), (layout, work.row, column))[0]
    added = static_map(_await_box, (residual,), (box, layout, pipeline, turn))[0]
    store_result(sums, bias, added, _in_box(y, _buffer(y, box), layout), epilogue.activation)
    if _ends_group(y, box):
        _store_group(y, box, work)
    if residual is not None and _ends_group(residual, box):
        sync_warp()
        release(pipeline, turn.stage)
        turn = next_turn(pipeline, turn)
    return box + 1, turn


@cuda.jit(device=True, forceinline=True)
def _await_box(residual: Boxed, box: int, layout: ThreadLayout, pipeline: Pipeline, turn: Turn) -> Cursor:
    return _in_box(residual, await_full(pipeline, turn) + box % residual.group * residual.box_bytes, layout)


@cuda.jit(device=True, forceinline=True)
def _store_group(y: Boxed, last: int, work: WorkTile) -> None:
    fence_proxy_async()
    sync_warp()
    own_row = WARP_ROWS * warp_index()
    if elect_one():
        for box in range(last - last % y.group, last + 1):
            address, column, row, head, batch = _corner(y, work, box, own_row)
            tma_store(_buffer(y, box) + own_row * y.line_bytes, address, column, row, head, batch)
        tma_store_commit()


@cuda.jit(device=True, forceinline=True)
def _buffer(y: Boxed, box: int) -> int:
    return shared_memory() + y.tma.offset + box % (OUTLET_GROUPS * y.group) * y.box_bytes


@cuda.jit(device=True, forceinline=True)
def _ends_group(operand: Boxed, box: int) -> bool:
    return (box + 1) % operand.group == 0 or box + 1 == operand.tma.boxes


@cuda.jit(device=True, forceinline=True)
def _corner(operand: Boxed, work: WorkTile, box: int, row: int) -> tuple[int, int, int, int, int]:
    """Its tensor map and its coordinates, of which the first counts pairs of bytes."""
    tma, column = operand.tma, work.column * (itemsize(operand.spec) // 2) + box * operand.line_bytes // 2
    return tensor_map(tma.map), column, work.row + row, work.head * tma.heads, work.batch * tma.batches


@cuda.jit(device=True, forceinline=True)
def _in_box(operand: Boxed, memory: int, layout: ThreadLayout) -> Cursor:
    """This thread's vectors. Its rows are eight apart, and so are swizzled alike."""
    rows, columns, size = placed(layout.rows, 0), placed(layout.columns, 0), itemsize(operand.spec)
    line = as_tile(rows.first * operand.line_bytes)
    own = (line + columns.first * size) ^ swizzle_of(line, operand.line_bytes - VECTOR_BYTES)
    address = memory + rows.steps * operand.line_bytes + (own ^ columns.steps * size)
    return Cursor(address, rows.steps >= 0, 1, 0, operand.spec)
