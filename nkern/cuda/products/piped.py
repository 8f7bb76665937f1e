"""Hopper's template for 16-bit operands. One thread has the copy engine fill a ring of stages, and groups of warps
multiply them where they lie. A block stays for many jobs, so that the ring fills while it finishes the last.
"""

from typing import Any

from nkern.cuda.engines import blank
from nkern.cuda.hopper import (
    arrive,
    await_earlier_products,
    await_products,
    copy_box,
    elected,
    prefetch_box,
    publish_mailboxes,
    start_product,
    tensor_maps,
)
from nkern.cuda.products.epilogue import finish
from nkern.cuda.products.places import job_of, placed
from nkern.cuda.products.records import BOX, BOX_BYTES, CHUNK_COLUMNS, GROUP, Epilogue, Feed, Job, Patch, Ring, Work
from nkern.cuda.records import MAILBOX_BYTES, WARP, Tile
from nkern.cuda.threads import (
    await_mailbox,
    block_index,
    expect_bytes,
    open_mailbox,
    shared_memory,
    sync_block,
    thread_index,
    warp_index,
)
from nkern.cuda.tile import carried, cut, inlined

_CHUNK_RUNS = CHUNK_COLUMNS // 4


@inlined
def run_piped(
    work: Work, ring: Ring, x: Feed, weight: Feed, kind: Any, shape: Any, patch: Patch, epilogue: Epilogue
) -> None:
    if thread_index() < ring.stages:
        open_mailbox(_full(ring, thread_index()), 1)
        open_mailbox(_free(ring, thread_index()), ring.groups * GROUP // WARP)
        publish_mailboxes()
    sync_block()
    if warp_index() < ring.groups * GROUP // WARP:
        _drain(work, ring, weight.offset, kind, shape, patch, epilogue)
    elif elected():
        _fill(work, ring, x, weight)


@inlined
def fetch_early(
    work: Work, ring: Ring, x: Feed, weight: Feed, kind: Any, shape: Any, patch: Any, epilogue: Any
) -> None:
    """The start of the block's first weights."""
    if warp_index() == 0 and elected():
        job = job_of(work, block_index())
        for k in range(job.start, min(job.stop, job.start + ring.early_depth), BOX):
            for box in range(weight.boxes):
                prefetch_box(*_box(weight, job, job.column + box * BOX, k))


@inlined
def _fill(work: Work, ring: Ring, x: Feed, weight: Feed) -> None:
    number, stage, lap = block_index(), 0, 0
    while number < work.count:
        job = job_of(work, number)
        for k in range(job.start, job.stop, BOX):
            await_mailbox(_free(ring, stage), lap ^ 1)
            expect_bytes(_full(ring, stage), ring.stage_bytes)
            _copy(x, ring, stage, job, job.row, k)
            _copy(weight, ring, stage, job, job.column, k)
            stage, lap = _next(ring, stage, lap)
        number += ring.blocks


@inlined
def _copy(feed: Feed, ring: Ring, stage: int, job: Job, row: int, k: int) -> None:
    for box in range(feed.boxes):
        target = _memory(ring, stage) + feed.offset + box * BOX_BYTES
        tensor_map, inner, outer, head, batch = _box(feed, job, row + box * BOX, k)
        copy_box(target, _full(ring, stage), tensor_map, inner, outer, head, batch)


@inlined
def _box(feed: Feed, job: Job, row: int, k: int) -> tuple[int, int, int, int, int]:
    """Its tensor map and its coordinates."""
    inner, outer = (row, k) if feed.transposed else (k, row)
    return tensor_maps() + feed.map, inner, outer, job.head * feed.heads, job.batch * feed.batches


@inlined
def _drain(work: Work, ring: Ring, weight_offset: int, kind: Any, shape: Any, patch: Patch, epilogue: Epilogue) -> None:
    number, stage, lap, last = block_index(), 0, 0, 0
    x_offset, leads = warp_index() * WARP // GROUP * BOX_BYTES, thread_index() % WARP == 0
    while number < work.count:
        job = job_of(work, number)
        sums = blank(shape)
        for k in range(job.start, job.stop, BOX):
            await_mailbox(_full(ring, stage), lap)
            sums = start_product(sums, _memory(ring, stage) + x_offset, _memory(ring, stage) + weight_offset, kind)
            await_earlier_products()
            if leads and k > job.start:
                arrive(_free(ring, last))
            last = stage
            stage, lap = _next(ring, stage, lap)
        sums = await_products(sums)
        if leads:
            arrive(_free(ring, last))
        carried(_finish_chunk, cut(sums, _CHUNK_RUNS), job.column, (epilogue, job, patch))
        number += ring.blocks


@inlined
def _finish_chunk(sums: Tile, column: int, epilogue: Epilogue, job: Job, patch: Patch) -> int:
    finish(epilogue, job, sums, placed(patch.rows, job.row), placed(patch.columns, column))
    return column + CHUNK_COLUMNS


@inlined
def _next(ring: Ring, stage: int, lap: int) -> tuple[int, int]:
    return (stage + 1, lap) if stage + 1 < ring.stages else (0, lap ^ 1)


@inlined
def _memory(ring: Ring, stage: int) -> int:
    return shared_memory() + stage * ring.stage_bytes


@inlined
def _full(ring: Ring, stage: int) -> int:
    return _memory(ring, ring.stages) + 2 * MAILBOX_BYTES * stage


@inlined
def _free(ring: Ring, stage: int) -> int:
    return _full(ring, stage) + MAILBOX_BYTES
