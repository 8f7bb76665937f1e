"""Starts on what will be needed later, as memory is otherwise idle between kernels and while a row is reduced.

A row is either fetched into the L2 cache, or queued in shared memory, which spares the wait for that cache too.
"""

from typing import Any

from nkern.cuda.cursors import entry_of, seek
from nkern.cuda.fetching import await_batches, close_batch, prefetch, prefetch_sector, start_moving_bytes
from nkern.cuda.memory import is_streamed, itemsize
from nkern.cuda.records import RUN_BYTES, SECTOR_BYTES, SLOTS, SPAN_PIECE, Cursor, Row, Slots, Span, View
from nkern.cuda.threads import block_index, shared_memory, sync_block, thread_index
from nkern.cuda.tile import as_integer, as_tile, each, first_given, inlined, ramp


@inlined
def fetch_span(span: Span) -> None:
    """The first blocks each take a piece."""
    skipped = block_index() * SPAN_PIECE
    if thread_index() == 0 and skipped < span.nbytes:
        start = Cursor(as_tile(span.address + skipped), as_tile(skipped) >= 0, 1, 0, span.form)
        prefetch(start, min(span.nbytes - skipped, SPAN_PIECE))


@inlined
def fetch_row(inputs: Any, row: Row, number: int) -> None:
    if (row.member == 0 or not row.team.clustered) and number < row.grid.count:
        each(_fetch, inputs, (row, number))


@inlined
def queue_row(inputs: Any, row: Row, number: int, slot: int) -> None:
    if number < row.grid.count:
        each(_queue, inputs, (row, number, slot))
    close_batch()


@inlined
def await_row(row: Row) -> None:
    """Wait for the row that was queued last. The other slot is then free."""
    await_batches(0)
    if row.team.pooled:
        sync_block()


@inlined
def arrived(view: View, cursor: Cursor, row: Row, slot: int) -> Cursor:
    """Where to load what `cursor` points to: in the queue, if `view` has one."""
    return first_given(each(_in_slot, (view.slots,), (view, cursor, row, slot))[0], cursor)


@inlined
def _fetch(view: View, row: Row, number: int) -> None:
    team = row.team
    if is_streamed(view.form) and view.step == itemsize(view.form):
        start, nbytes = _segment(view, row, number)
        if team.clustered:
            prefetch(Cursor(as_tile(start), as_tile(nbytes) > 0, view.depth, view.pitch, view.form), nbytes)
        else:
            for skipped in range(0, _length(row) * itemsize(view.form), team.threads * SECTOR_BYTES):
                if skipped + row.member * SECTOR_BYTES < nbytes:
                    prefetch_sector(start + skipped + row.member * SECTOR_BYTES)


@inlined
def _queue(view: View, row: Row, number: int, slot: int) -> None:
    each(_fill_slot, (view.slots,), (view, row, number, slot))


@inlined
def _fill_slot(slots: Slots, view: View, row: Row, number: int, slot: int) -> None:
    """Moves start on 16 bytes, so a row that does not brings a little of what lies before it."""
    start, nbytes = _segment(view, row, number)
    lead, first, steps = start & slots.skews, row.member * RUN_BYTES, ramp(slots.moves) * row.team.threads * RUN_BYTES
    start_moving_bytes(start - lead + first, _slot(slots, row, slot) + first, steps, lead + nbytes - first)


@inlined
def _in_slot(slots: Slots, view: View, cursor: Cursor, row: Row, slot: int) -> Cursor:
    lead = _segment(view, row, row.number)[0] & slots.skews
    first = _slot(slots, row, slot) + lead + row.member * row.team.lanes * view.step
    return Cursor(first + row.steps * view.step, cursor.mask, view.depth, view.pitch, slots.form)


@inlined
def _slot(slots: Slots, row: Row, slot: int) -> int:
    teams_before = (thread_index() - row.member) // row.team.threads
    return shared_memory() + slots.offset + (teams_before * SLOTS + slot) * slots.nbytes


@inlined
def _segment(view: View, row: Row, number: int) -> tuple[int, int]:
    """The address and the size of this block's part of a contiguous row."""
    first = row.segment * _length(row)
    start = as_integer(seek(view, entry_of(row.grid, number), row.mask).address) + first * view.step
    return start, min(_length(row), row.team.width - first) * view.step


@inlined
def _length(row: Row) -> int:
    return len(row.steps) * row.team.threads * row.team.lanes
