"""The GEMV, for a few rows, whose time goes on reading the weight: once, and as it is stored.

A block takes a few of the weight's rows, and its warps share K.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.matmul import QUEUED, Epilogue, GemvLayout, Queue, TileScheduler, Weights, WorkTile
from nkern.cuda.params.views import SINK_BYTES, Cursor, Tile
from nkern.cuda.primitives.cursors import only
from nkern.cuda.primitives.fetching import cp_async, cp_async_commit, cp_async_wait, prefetch, touch
from nkern.cuda.primitives.layout import at, moved, over, placed, single
from nkern.cuda.primitives.maths import plus
from nkern.cuda.primitives.memory import load, regrouped, store
from nkern.cuda.primitives.mma import blank, mma
from nkern.cuda.primitives.reductions import across_warp, summed
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block, sync_warp, thread_index, warp_index
from nkern.cuda.primitives.tile import first_given, static_map, static_reduce
from nkern.cuda.templates.dequant import decoder_arguments
from nkern.cuda.templates.epilogue import finish
from nkern.cuda.templates.scheduler import selected, work_tile


@cuda.jit(device=True, forceinline=True)
def run_gemv(
    scheduler: TileScheduler, gemv: GemvLayout, queue: Queue | None, x: Matrix, weights: Weights, epilogue: Epilogue
) -> None:
    work = work_tile(scheduler, block_index())
    codes, stride = selected(weights.codes, work), gemv.threads // WARP * gemv.warp_span
    k, memory = work.start + warp_index() * gemv.warp_span, shared_memory() + warp_index() * gemv.shares.jumps[2]
    x, m, n = selected(x, work), placed(gemv.rows, work.row), placed(gemv.columns, work.column)
    wanted = gemv, work, codes, weights.parts, x, m
    for stage in range(QUEUED - 1):
        _request(queue, k + stage * stride, stage, memory, wanted)
    given = x, weights.decoder, m, n, decoder_arguments(weights, n)
    sums, stage = blank(gemv.sums), 0
    while k < work.stop:
        _request(queue, k + (QUEUED - 1) * stride, stage - 1 if stage else QUEUED - 1, memory, wanted)
        arrived = first_given(static_map(_arrived, (queue,), (work, k // gemv.codes_per_byte, memory, stage))[0], codes)
        sums = static_reduce(
            _add, static_map(_piece, gemv.pieces, (placed(gemv.ks, k).first, arrived, given)), sums, ()
        )
        k, stage = k + stride, stage + 1 if stage + 1 < QUEUED else 0
    _finish_together(scheduler, gemv, epilogue, work, across_warp(sums, gemv.reduce_width, plus))


@cuda.jit(device=True, forceinline=True)
def fetch_early(
    scheduler: TileScheduler, gemv: GemvLayout, queue: Any, x: Matrix, weights: Weights, epilogue: Epilogue
) -> None:
    """Memory would be idle between two kernels."""
    if block_index() < gemv.first_wave and thread_index() < scheduler.tile_columns:
        work, codes = work_tile(scheduler, block_index()), weights.codes
        row = at(selected(codes, work), single(work.column + thread_index()), single(work.start // gemv.codes_per_byte))
        prefetch(row, min((work.stop - work.start) // gemv.codes_per_byte * codes.step, gemv.early_bytes))


@cuda.jit(device=True, forceinline=True)
def _request(queue: Queue | None, k: int, stage: int, memory: int, wanted: Any) -> None:
    """Each thread moves just the codes that it will read, and so waits for no other."""
    if queue is not None:
        gemv, work, codes, scales, x, m = wanted
        if k < work.stop:
            memory += stage * queue.stage_bytes
            target = over(moved(queue.stage, memory), queue.layout, 0, 0)
            cp_async(over(codes, queue.layout, work.column, k // gemv.codes_per_byte), target)
            if queue.sinks:  # The warp's threads all read these, so they wait in the L1 cache.
                lane = thread_index() % WARP
                sink = static_reduce(
                    _touch, scales, memory + queue.sinks + 4 * lane, (k + lane * gemv.warp_span // WARP,)
                )
                touch(at(x, m, single(placed(gemv.ks, k).first)), sink)
        cp_async_commit()


@cuda.jit(device=True, forceinline=True)
def _touch(scales: Matrix, sink: int, k: int) -> int:
    touch(at(scales, single(0), single(k)), sink)
    return sink + SINK_BYTES


@cuda.jit(device=True, forceinline=True)
def _arrived(queue: Queue, work: WorkTile, column: int, memory: int, stage: int) -> Matrix:
    """The stage, placed so that the weight's own indices find their codes in it."""
    cp_async_wait(QUEUED - 1)
    return moved(queue.stage, memory + stage * queue.stage_bytes - work.column * queue.stage.pitch - column)


@cuda.jit(device=True, forceinline=True)
def _piece(skipped: int, k: int, codes: Matrix, given: Any) -> tuple[Tile, Tile]:
    x, decoder, m, n, arguments = given
    return decoder(n, k + skipped, codes, *arguments), load(at(x, m, single(k + skipped)))


@cuda.jit(device=True, forceinline=True)
def _add(piece: tuple[Tile, Tile], sums: Tile) -> Tile:
    return mma(sums, piece[0], piece[1])


@cuda.jit(device=True, forceinline=True)
def _finish_together(
    scheduler: TileScheduler, gemv: GemvLayout, epilogue: Epilogue, work: WorkTile, sums: Tile
) -> None:
    shares, warp_bytes = moved(gemv.shares, shared_memory()), gemv.shares.jumps[2]
    own = over(moved(shares, thread_index() // WARP * warp_bytes), gemv.layout, 0, 0)
    sync_warp()  # The shares take the place of the warp's queue.
    store(only(own, thread_index() % gemv.reduce_width == 0), regrouped(sums, own))
    sync_block()
    entry = thread_index()
    while entry < scheduler.tile_rows * scheduler.tile_columns:
        row, column = entry // scheduler.tile_columns, entry % scheduler.tile_columns
        first = at(shares, single(row), single(column))
        total = summed(Cursor(first.address, first.mask, gemv.threads // WARP, warp_bytes, first.spec), 1)
        finish(epilogue, work, total, single(work.row + row), single(work.column + column))
        entry += gemv.threads
