"""The loops that run a kernel on every row, with or without sums over the rows."""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import SECTOR_BYTES, VECTOR_BYTES
from nkern.cuda.params.views import Cursor, Grid, Outlets, Row, RowGroup, Sum, Tile, View
from nkern.cuda.primitives.cursors import along, entry_of, only, quotient, seek, shifted
from nkern.cuda.primitives.lookahead import arrived, await_row, fetch_row, queue_row
from nkern.cuda.primitives.memory import load, load_index, store, zeros
from nkern.cuda.primitives.reductions import open_exchange
from nkern.cuda.primitives.threads import block_index, shfl_xor, thread_index
from nkern.cuda.primitives.tile import (
    as_integer,
    as_tile,
    cut,
    cut_columns,
    filled,
    first_given,
    number_at,
    static_map,
    where,
    with_vec,
)


@cuda.jit(device=True, forceinline=True)
def run_rows(
    grid: Grid, group: RowGroup, groups: int | None, kernel: Any, inputs: Any, outputs: Any, extras: Any
) -> None:
    """Call `kernel(row, *inputs, *outputs, *extras)` with a row group for each row. About `groups` run at once."""
    open_exchange(group)
    number, split_index = _place(grid, group)
    row = _row(grid, group, number, split_index, 0)
    if groups is not None:
        fetch_row(inputs, row, number + groups)
    kernel(row, *(static_map(_seek_row, inputs + outputs, (row,)) + extras))


@cuda.jit(device=True, forceinline=True)
def run_summing_rows(
    grid: Grid, group: RowGroup, groups: int, finishes: int, kernel: Any, inputs: Any, outputs: Any, outlets: Any,
    extras: Any,
) -> None:  # fmt: skip
    """As `run_rows`, but `groups` share the rows. The kernel takes and returns sums: a partial for a group or a few.

    If it `finishes`, there is one partial, which is written as the result.
    """
    open_exchange(group)
    own, split_index = _place(grid, group)
    first = _row(grid, group, own, split_index, 0)
    sums = static_map(_start_sum, outlets, (first,))
    if group.queued:
        queue_row(inputs, first, own, 0)
    # Row groups in one block must take the same turns, even where some have no row left.
    ahead, exchanges, stage = _group_in_block(grid, group), 0, 0
    leader = own - ahead
    while leader < grid.count:
        number = leader + ahead if ahead == 0 or own < groups else grid.count
        row = _row(grid, group, number, split_index, exchanges)
        if group.queued:
            await_row(row)
            queue_row(inputs, row, number + groups, stage ^ 1)
        else:
            fetch_row(inputs, row, number + groups)
        cursors = static_map(_seek_input, inputs, (row, stage)) + static_map(_seek_row, outputs, (row,))
        sums = kernel(row, *(cursors + sums + extras))
        leader, exchanges, stage = leader + groups, exchanges + group.passes, stage ^ 1
    static_map(_finish_sum, sums, (first, own < groups, finishes))


@cuda.jit(device=True, forceinline=True)
def inside(row: Row, tile: Tile, fill: float) -> Tile:
    """`tile`, with `fill` in the vectors that lie past the row's end."""
    return where(row.mask, tile, fill)


@cuda.jit(device=True, forceinline=True)
def accumulated(row: Row, total: Sum | None, term: Tile) -> Sum | None:
    # A test for None would make it an Optional, decided at run time.
    return static_map(_added, (total,), (row, term))[0]


@cuda.jit(device=True, forceinline=True)
def _added(total: Sum, row: Row, term: Tile) -> Sum:
    return Sum(total.value + term if _exists(row.grid, row.group, row.number) else total.value, total.outlets)


@cuda.jit(device=True, forceinline=True)
def load_once(row: Row, cursor: Cursor | None, default: float) -> Tile:
    """From an operand that has one element for each row, unless it is absent."""
    return first_given(static_map(_load_once, (cursor,), (row,))[0], filled(row.group.reciprocal, default))


@cuda.jit(device=True, forceinline=True)
def load_index_once(row: Row, cursor: Cursor) -> int:
    return as_integer(load_index(_first_vector(cursor, row)))


@cuda.jit(device=True, forceinline=True)
def _load_once(cursor: Cursor, row: Row) -> Tile:
    return cut(with_vec(load(_first_vector(cursor, row)), 1), 1)[0]


@cuda.jit(device=True, forceinline=True)
def _first_vector(cursor: Cursor, row: Row) -> Cursor:
    exists = as_tile(row.number) < row.grid.count
    return Cursor(as_tile(as_integer(cursor.address)), exists, cursor.extra_size, cursor.pitch, cursor.spec)


@cuda.jit(device=True, forceinline=True)
def position_of(row: Row, column: int) -> int:
    """Which of this thread's numbers is at that column, or -1."""
    group, ahead = row.group, column - row.first
    if group.ragged and ahead == as_integer(number_at(row.steps, len(row.steps) - 1)):
        return len(row.steps) - 1
    if not 0 <= ahead < group.length // (group.threads * group.vec) * group.step or column >= row.stop:
        return -1
    vector, element = divmod(ahead, group.step)
    return vector * group.vec + element if element < group.vec else -1


@cuda.jit(device=True, forceinline=True)
def store_once(row: Row, cursor: Cursor | None, tile: Tile) -> None:
    """Store to an operand that has one element for each row."""
    if cursor is not None:
        store(only(_first_vector(cursor, row), row.rank + row.split_index == 0), tile)


@cuda.jit(device=True, forceinline=True)
def _place(grid: Grid, group: RowGroup) -> tuple[int, int]:
    """This thread's row group, and its split of their rows."""
    cluster = as_integer(quotient(as_tile(block_index()), group.by_splits))
    number = cluster * (grid.threads // group.threads) + _group_in_block(grid, group)
    return number, block_index() - cluster * group.splits


@cuda.jit(device=True, forceinline=True)
def _group_in_block(grid: Grid, group: RowGroup) -> int:
    if group.across:
        return thread_index() % (grid.threads // group.threads)
    return thread_index() // group.threads if group.threads < grid.threads else 0


@cuda.jit(device=True, forceinline=True)
def _rank(grid: Grid, group: RowGroup) -> int:
    if group.across:
        return thread_index() // (grid.threads // group.threads)
    return thread_index() % group.threads if group.threads < grid.threads else thread_index()


@cuda.jit(device=True, forceinline=True)
def _exists(grid: Grid, group: RowGroup, number: int) -> bool:
    return group.threads == grid.threads or number < grid.count


@cuda.jit(device=True, forceinline=True)
def _row(grid: Grid, group: RowGroup, number: int, split_index: int, exchanges: int) -> Row:
    rank = _rank(grid, group)
    first, steps, mask, stop = group.columns(grid, group, group.layout, number, split_index, rank)
    return Row(
        number, split_index, rank, first, steps, mask & _exists(grid, group, number), stop, exchanges, grid, group
    )


@cuda.jit(device=True, forceinline=True)
def _seek_row(view: View, row: Row) -> Cursor:
    start = seek(view, entry_of(row.grid, row.number), row.mask)
    return shifted(start, along(view.step, view.repeat, row.first, row.steps) + (row.first + row.steps) * view.slope)


@cuda.jit(device=True, forceinline=True)
def _seek_input(view: View, row: Row, stage: int) -> Cursor:
    return arrived(view, _seek_row(view, row), row, stage)


@cuda.jit(device=True, forceinline=True)
def _start_sum(outlets: Outlets, row: Row) -> Sum:
    return Sum(zeros(_seek_row(outlets.partials, row)), outlets)


@cuda.jit(device=True, forceinline=True)
def _finish_sum(total: Sum, row: Row, has_partial: bool, finishes: int) -> None:
    value, group = total.value, row.group
    for level in range(5):
        if group.threads <= 1 << level < group.threads * group.merged:
            value = value + shfl_xor(value, 1 << level)
    outlets, writes = total.outlets, has_partial and row.number % group.merged == 0
    if finishes:
        store(static_map(_seek_sum, (outlets.finished,), (row, writes))[0], value)
    else:
        _store_sectors(_seek_sum(outlets.partials, row, writes), value, outlets.halves)


@cuda.jit(device=True, forceinline=True)
def _seek_sum(outlet: View, row: Row, writes: bool) -> Cursor:
    return only(shifted(_seek_row(outlet, row), row.number // row.group.merged * outlet.pitch), writes)


@cuda.jit(device=True, forceinline=True)
def _store_sectors(cursor: Cursor, tile: Tile, halves: Any) -> None:
    """A vector of 32 bytes takes two stores. They cost half as much if each two threads fill one sector at a time."""
    if halves is None:
        store(cursor, tile)
    else:
        (low, high), odd = cut_columns(tile, 4), as_tile(thread_index() & 1)
        theirs = shfl_xor(where(odd > 0, low, high), 1)
        first = Cursor(cursor.address - odd * VECTOR_BYTES, cursor.mask, 1, 0, halves)
        store(first, where(odd > 0, theirs, low))
        store(shifted(first, SECTOR_BYTES), where(odd > 0, high, theirs))
