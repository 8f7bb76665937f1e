"""The GEMM, for any dtypes and strides: both operands pass through shared memory, tile by tile."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.matmul import Epilogue, SmemOperand, TileScheduler, WorkTile
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.layout import moved, over, placed
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.mma import blank, mma
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block
from nkern.cuda.primitives.tile import static_reduce
from nkern.cuda.templates.dequant import load_row_factors, selected_weights
from nkern.cuda.templates.epilogue import finish
from nkern.cuda.templates.scheduler import work_tile


@cuda.jit(device=True, forceinline=True)
def run_gemm(
    scheduler: TileScheduler, x: SmemOperand, weight: SmemOperand, span: int, steps: Any, buffer_bytes: int,
    shape: Any, layout: ThreadLayout, epilogue: Epilogue,
) -> None:  # fmt: skip
    """A turn covers `span` of K, in `steps`. Two buffers take turns, so that one barrier is enough."""
    work = work_tile(scheduler, block_index())
    sums, k, buffer = blank(shape), work.start, 0
    next_x, next_weights = _fetched(x, work, work.row, k), _fetched(weight, work, work.column, k)
    while k < work.stop:
        memory = shared_memory() + buffer
        store(over(moved(x.written, memory), x.layout, 0, 0), next_x)
        store(over(moved(weight.written, memory), weight.layout, 0, 0), next_weights)
        k, buffer = k + span, buffer_bytes - buffer
        next_x, next_weights = _fetched(x, work, work.row, k), _fetched(weight, work, work.column, k)
        sync_block()  # After the loads, or the assembler puts them off until their latency shows.
        sums = static_reduce(_step, steps, sums, (x, weight, memory))
    finish(epilogue, work, sums, placed(layout.rows, work.row), placed(layout.columns, work.column))


@cuda.jit(device=True, forceinline=True)
def _fetched(operand: SmemOperand, work: WorkTile, row: int, k: int) -> Tile:
    weights, n = selected_weights(operand.weights, work), placed(operand.layout.rows, row)
    return weights.decoder(weights, load_row_factors(weights, n), n, placed(operand.layout.columns, k))


@cuda.jit(device=True, forceinline=True)
def _step(k: int, sums: Tile, x: SmemOperand, weight: SmemOperand, memory: int) -> Tile:
    return mma(sums, _fragments(x, memory, k), _fragments(weight, memory, k))


@cuda.jit(device=True, forceinline=True)
def _fragments(operand: SmemOperand, memory: int, k: int) -> Tile:
    return load(over(moved(operand.read, memory), operand.fragments, 0, k))
