"""Starts on what will be needed later, as memory is otherwise idle between kernels and while a row is reduced.

A row is either fetched into the L2 cache, or queued in shared memory, which spares the wait for that cache too.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import SECTOR_BYTES, VECTOR_BYTES
from nkern.cuda.params.views import SPAN_PIECE, STAGES, Cursor, Row, Span, Stages, View
from nkern.cuda.primitives.cursors import entry_of, seek
from nkern.cuda.primitives.fetching import cp_async_bytes, cp_async_commit, cp_async_wait, prefetch, prefetch_sector
from nkern.cuda.primitives.memory import is_data, itemsize
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block, thread_index
from nkern.cuda.primitives.tile import as_integer, as_tile, first_given, ramp, static_map


@cuda.jit(device=True, forceinline=True)
def fetch_span(span: Span) -> None:
    """The first blocks each take a piece."""
    skipped = block_index() * SPAN_PIECE
    if thread_index() == 0 and skipped < span.nbytes:
        start = Cursor(as_tile(span.address + skipped), as_tile(skipped) >= 0, 1, 0, span.spec)
        prefetch(start, min(span.nbytes - skipped, SPAN_PIECE))


@cuda.jit(device=True, forceinline=True)
def fetch_row(inputs: Any, row: Row, number: int) -> None:
    if (row.rank == 0 or not row.group.clustered) and number < row.grid.count:
        static_map(_fetch, inputs, (row, number))


@cuda.jit(device=True, forceinline=True)
def queue_row(inputs: Any, row: Row, number: int, stage: int) -> None:
    if number < row.grid.count:
        static_map(_queue, inputs, (row, number, stage))
    cp_async_commit()


@cuda.jit(device=True, forceinline=True)
def await_row(row: Row) -> None:
    """Wait for the row that was queued last. The other stage is then free."""
    cp_async_wait(0)
    if row.group.pooled:
        sync_block()


@cuda.jit(device=True, forceinline=True)
def arrived(view: View, cursor: Cursor, row: Row, stage: int) -> Cursor:
    """Where to load what `cursor` points to: in the queue, if `view` has one."""
    return first_given(static_map(_in_stage, (view.stages,), (view, cursor, row, stage))[0], cursor)


@cuda.jit(device=True, forceinline=True)
def _fetch(view: View, row: Row, number: int) -> None:
    group = row.group
    if is_data(view.spec) and view.step == itemsize(view.spec):
        start, nbytes = _split_range(view, row, number)
        if group.clustered:
            prefetch(Cursor(as_tile(start), as_tile(nbytes) > 0, view.extra_size, view.pitch, view.spec), nbytes)
        else:
            for skipped in range(0, group.length * itemsize(view.spec), group.threads * SECTOR_BYTES):
                if skipped + row.rank * SECTOR_BYTES < nbytes:
                    prefetch_sector(start + skipped + row.rank * SECTOR_BYTES)


@cuda.jit(device=True, forceinline=True)
def _queue(view: View, row: Row, number: int, stage: int) -> None:
    static_map(_fill_stage, (view.stages,), (view, row, number, stage))


@cuda.jit(device=True, forceinline=True)
def _fill_stage(stages: Stages, view: View, row: Row, number: int, stage: int) -> None:
    """Moves start on 16 bytes, so a row that does not brings a little of what lies before it."""
    start, nbytes = _split_range(view, row, number)
    lead, first = start & stages.misalignments, row.rank * VECTOR_BYTES
    steps = ramp(stages.moves) * row.group.threads * VECTOR_BYTES
    cp_async_bytes(start - lead + first, _stage(stages, row, stage) + first, steps, lead + nbytes - first)


@cuda.jit(device=True, forceinline=True)
def _in_stage(stages: Stages, view: View, cursor: Cursor, row: Row, stage: int) -> Cursor:
    lead = _split_range(view, row, row.number)[0] & stages.misalignments
    first = _stage(stages, row, stage) + lead + row.rank * row.group.vec * view.step
    return Cursor(first + row.steps * view.step, cursor.mask, view.extra_size, view.pitch, stages.spec)


@cuda.jit(device=True, forceinline=True)
def _stage(stages: Stages, row: Row, stage: int) -> int:
    groups_before = (thread_index() - row.rank) // row.group.threads
    return shared_memory() + stages.offset + (groups_before * STAGES + stage) * stages.nbytes


@cuda.jit(device=True, forceinline=True)
def _split_range(view: View, row: Row, number: int) -> tuple[int, int]:
    """The address and the size of this block's part of a contiguous row."""
    first = row.split_index * row.group.length
    start = as_integer(seek(view, entry_of(row.grid, number), row.mask).address) + first * view.step
    return start, min(row.group.length, row.group.width - first) * view.step
