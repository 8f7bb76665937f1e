"""The product on any GPU with `mma.sync`. A block's threads keep a ring of stages full, and its warps multiply them."""

from numba import cuda

from nkern.cuda.params.matmul import Epilogue, TileScheduler, WorkTile
from nkern.cuda.params.mma import Pipeline, Turn
from nkern.cuda.params.quantized import Staging, WarpTiling
from nkern.cuda.primitives.fetching import cp_async_commit, cp_async_wait
from nkern.cuda.primitives.layout import placed
from nkern.cuda.primitives.threads import block_index, sync_block
from nkern.cuda.templates.dequant import load_row_factors
from nkern.cuda.templates.epilogue import finish_shares, leave_shares
from nkern.cuda.templates.pipeline import next_turn, stage_memory
from nkern.cuda.templates.quantized.staging import fetch_factors, put_factors, start_copies
from nkern.cuda.templates.quantized.warps import multiply_stage, start_sums
from nkern.cuda.templates.scheduler import work_tile


@cuda.jit(device=True, forceinline=True)
def run_ring(
    scheduler: TileScheduler, staging: Staging, ring: Pipeline, tiling: WarpTiling, epilogue: Epilogue
) -> None:
    work, turn, last = work_tile(scheduler, block_index()), Turn(0, 0), ring.stages - 1
    factors = fetch_factors(staging, work.column, work.start)
    for stage in range(ring.stages - 1):
        _request(staging, work, work.start + stage * staging.span, stage_memory(ring, stage))
    row_factors = load_row_factors(staging.source, placed(tiling.columns, work.column))
    sums, k = start_sums(tiling), work.start
    while k < work.stop:
        put_factors(staging, factors, stage_memory(ring, turn.stage))
        factors = fetch_factors(staging, work.column, k + staging.span)
        cp_async_wait(ring.stages - 2)
        sync_block()
        _request(staging, work, k + (ring.stages - 1) * staging.span, stage_memory(ring, last))
        sums = multiply_stage(sums, tiling, staging.staged, row_factors, stage_memory(ring, turn.stage))
        k, last, turn = k + staging.span, turn.stage, next_turn(ring, turn)
    sync_block()  # The shares take the place of the stages.
    leave_shares(tiling.shares, tiling.settle(sums, tiling, row_factors))
    sync_block()
    finish_shares(scheduler, tiling.shares, epilogue, work)


@cuda.jit(device=True, forceinline=True)
def _request(staging: Staging, work: WorkTile, k: int, memory: int) -> None:
    if k < work.stop:
        start_copies(staging, work, k, memory)
    cp_async_commit()
