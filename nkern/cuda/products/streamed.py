"""The template for a few rows, whose time goes on reading the weight: once, and as it is stored.

A block takes a few of the weight's rows, and its warps share their depth.
"""

from typing import Any

from nkern.cuda.cursors import only
from nkern.cuda.engines import blank, multiply
from nkern.cuda.fetching import await_batches, close_batch, prefetch, start_moving, touch
from nkern.cuda.maths import plus
from nkern.cuda.memory import load, regrouped, store
from nkern.cuda.movement import summed
from nkern.cuda.products.decoders import decoder_arguments
from nkern.cuda.products.epilogue import finish
from nkern.cuda.products.places import at, job_of, moved, over, placed, selected, single
from nkern.cuda.products.records import Epilogue, Job, Matrix, Patch, Queue, Stream, Weights, Work
from nkern.cuda.records import QUEUED, SINK_BYTES, WARP, Cursor, Tile
from nkern.cuda.reductions import across_warp
from nkern.cuda.threads import block_index, shared_memory, sync_block, sync_warp, thread_index, warp_index
from nkern.cuda.tile import carried, each, first_given, inlined


@inlined
def run_streamed(
    work: Work, stream: Stream, queue: Queue | None, x: Matrix, weights: Weights, epilogue: Epilogue
) -> None:
    job = job_of(work, block_index())
    codes, stride = selected(weights.codes, job), stream.threads // WARP * stream.warp_span
    k, memory = job.start + warp_index() * stream.warp_span, shared_memory() + warp_index() * stream.shares.jumps[2]
    x, m, n = selected(x, job), placed(stream.rows, job.row), placed(stream.columns, job.column)
    wanted = stream, job, codes, weights.parts, x, m
    for slot in range(QUEUED - 1):
        _request(queue, k + slot * stride, slot, memory, wanted)
    given = x, weights.decoder, m, n, decoder_arguments(weights, n)
    sums, slot = blank(stream.sums), 0
    while k < job.stop:
        _request(queue, k + (QUEUED - 1) * stride, slot - 1 if slot else QUEUED - 1, memory, wanted)
        arrived = first_given(each(_arrived, (queue,), (job, k // stream.packing, memory, slot))[0], codes)
        sums = carried(_add, each(_piece, stream.pieces, (placed(stream.depths, k).first, arrived, given)), sums, ())
        k, slot = k + stride, slot + 1 if slot + 1 < QUEUED else 0
    _finish_together(work, stream, epilogue, job, across_warp(sums, stream.sharers, plus))


@inlined
def fetch_early(work: Work, stream: Stream, queue: Any, x: Matrix, weights: Weights, epilogue: Epilogue) -> None:
    """Memory would be idle between two kernels."""
    if block_index() < stream.first_wave and thread_index() < work.tile_columns:
        job, codes = job_of(work, block_index()), weights.codes
        row = at(selected(codes, job), single(job.column + thread_index()), single(job.start // stream.packing))
        prefetch(row, min((job.stop - job.start) // stream.packing * codes.step, stream.early_bytes))


@inlined
def _request(queue: Queue | None, k: int, slot: int, memory: int, wanted: Any) -> None:
    """Each thread moves just the codes that it will read, and so waits for no other."""
    if queue is not None:
        stream, job, codes, scales, x, m = wanted
        if k < job.stop:
            memory += slot * queue.slot_bytes
            target = over(moved(queue.slot, memory), queue.patch, 0, 0)
            start_moving(over(codes, queue.patch, job.column, k // stream.packing), target)
            if queue.sinks:  # The warp's threads all read these, so they wait in the L1 cache.
                lane = thread_index() % WARP
                sink = carried(_touch, scales, memory + queue.sinks + 4 * lane, (k + lane * stream.warp_span // WARP,))
                touch(at(x, m, single(placed(stream.depths, k).first)), sink)
        close_batch()


@inlined
def _touch(scales: Matrix, sink: int, k: int) -> int:
    touch(at(scales, single(0), single(k)), sink)
    return sink + SINK_BYTES


@inlined
def _arrived(queue: Queue, job: Job, column: int, memory: int, slot: int) -> Matrix:
    """The slot, placed so that the weight's own indices find their codes in it."""
    await_batches(QUEUED - 1)
    return moved(queue.slot, memory + slot * queue.slot_bytes - job.column * queue.slot.pitch - column)


@inlined
def _piece(skipped: int, k: int, codes: Matrix, given: Any) -> tuple[Tile, Tile]:
    x, decoder, m, n, arguments = given
    return decoder(n, k + skipped, codes, *arguments), load(at(x, m, single(k + skipped)))


@inlined
def _add(piece: tuple[Tile, Tile], sums: Tile) -> Tile:
    return multiply(sums, piece[0], piece[1])


@inlined
def _finish_together(work: Work, stream: Stream, epilogue: Epilogue, job: Job, sums: Tile) -> None:
    shares, warp_bytes = moved(stream.shares, shared_memory()), stream.shares.jumps[2]
    own = over(moved(shares, thread_index() // WARP * warp_bytes), stream.patch, 0, 0)
    sync_warp()  # The shares take the place of the warp's queue.
    store(only(own, thread_index() % stream.sharers == 0), regrouped(sums, own))
    sync_block()
    entry = thread_index()
    while entry < work.tile_rows * work.tile_columns:
        row, column = entry // work.tile_columns, entry % work.tile_columns
        first = at(shares, single(row), single(column))
        total = summed(Cursor(first.address, first.mask, stream.threads // WARP, warp_bytes, first.form), 1)
        finish(epilogue, job, total, single(job.row + row), single(job.column + column))
        entry += stream.threads


@inlined
def run_decode(work: Work, patch: Patch, weights: Weights, y: Matrix) -> None:
    """Write the weights themselves. A thread has one run of each of a few rows."""
    job = job_of(work, block_index())
    n, k = placed(patch.rows, job.row), placed(patch.columns, job.column).first
    store(at(y, n, single(k)), weights.decoder(n, k, weights.codes, *decoder_arguments(weights, n)))
