"""The template for many rows, of any dtypes and strides: both operands pass through shared memory, tile by tile."""

from typing import Any

from nkern.cuda.engines import blank, multiply
from nkern.cuda.memory import load, store
from nkern.cuda.products.epilogue import finish
from nkern.cuda.products.places import job_of, moved, over, placed, selected
from nkern.cuda.products.records import Epilogue, Job, Patch, Staging, Work
from nkern.cuda.records import Tile
from nkern.cuda.threads import block_index, shared_memory, sync_block
from nkern.cuda.tile import carried, inlined


@inlined
def run_tiled(
    work: Work, x: Staging, weight: Staging, span: int, steps: Any, buffer_bytes: int, shape: Any, patch: Patch,
    epilogue: Epilogue,
) -> None:  # fmt: skip
    """A turn covers `span` of the depth, in `steps`. Two buffers take turns, so that one barrier is enough."""
    job = job_of(work, block_index())
    sums, k, buffer = blank(shape), job.start, 0
    next_x, next_weights = _fetched(x, job, job.row, k), _fetched(weight, job, job.column, k)
    while k < job.stop:
        memory = shared_memory() + buffer
        store(over(moved(x.written, memory), x.patch, 0, 0), next_x)
        store(over(moved(weight.written, memory), weight.patch, 0, 0), next_weights)
        k, buffer = k + span, buffer_bytes - buffer
        next_x, next_weights = _fetched(x, job, job.row, k), _fetched(weight, job, job.column, k)
        sync_block()  # After the loads, or the assembler puts them off until their latency shows.
        sums = carried(_step, steps, sums, (x, weight, memory))
    finish(epilogue, job, sums, placed(patch.rows, job.row), placed(patch.columns, job.column))


@inlined
def _fetched(operand: Staging, job: Job, row: int, k: int) -> Tile:
    return load(over(selected(operand.matrix, job), operand.patch, row, k))


@inlined
def _step(k: int, sums: Tile, x: Staging, weight: Staging, memory: int) -> Tile:
    return multiply(sums, _fragments(x, memory, k), _fragments(weight, memory, k))


@inlined
def _fragments(operand: Staging, memory: int, k: int) -> Tile:
    return load(over(moved(operand.read, memory), operand.fragments, 0, k))
