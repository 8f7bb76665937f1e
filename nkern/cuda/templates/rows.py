"""The loops that run a kernel on every row, with or without sums over the rows."""

from typing import Any

from numba import cuda

from nkern.cuda.params.views import Cursor, Grid, Row, RowGroup, Sum, Tile, View
from nkern.cuda.primitives.cursors import along, entry_of, only, quotient, seek, shifted
from nkern.cuda.primitives.lookahead import arrived, await_row, fetch_row, queue_row
from nkern.cuda.primitives.memory import load, load_index, store, zeros
from nkern.cuda.primitives.reductions import open_exchange
from nkern.cuda.primitives.threads import block_index, shfl_xor, thread_index
from nkern.cuda.primitives.tile import (
    as_integer,
    as_tile,
    below,
    cut,
    filled,
    first_given,
    ramp,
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
    grid: Grid, group: RowGroup, groups: int, kernel: Any, inputs: Any, outputs: Any, partials: Any, extras: Any
) -> None:
    """As `run_rows`, but `groups` share the rows. The kernel takes and returns sums: a partial for a group or a few."""
    open_exchange(group)
    own, split_index = _place(grid, group)
    first = _row(grid, group, own, split_index, 0)
    sums = static_map(_start_sum, partials, (first,))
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
    static_map(_finish_sum, sums, (first, own < groups))


@cuda.jit(device=True, forceinline=True)
def inside(row: Row, tile: Tile, fill: float) -> Tile:
    """`tile`, with `fill` in the vectors that lie past the row's end."""
    return where(row.mask, tile, fill)


@cuda.jit(device=True, forceinline=True)
def accumulated(row: Row, total: Sum | None, term: Tile) -> Sum | None:
    return static_map(_added, (total,), (row, term))[
        0
    ]  # A test for None would make it an Optional, decided at run time.


@cuda.jit(device=True, forceinline=True)
def _added(total: Sum, row: Row, term: Tile) -> Sum:
    return Sum(total.value + term if _exists(row.grid, row.group, row.number) else total.value, total.partial)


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
    if not 0 <= ahead < len(row.steps) * group.threads * group.vec:
        return -1
    vector, element = divmod(ahead, group.threads * group.vec)
    return vector * group.vec + element if element < group.vec else -1


@cuda.jit(device=True, forceinline=True)
def store_once(row: Row, cursor: Cursor | None, tile: Tile) -> None:
    """Store to an operand that has one element for each row."""
    if cursor is not None:
        store(only(cursor, row.first + row.steps == 0), tile)


@cuda.jit(device=True, forceinline=True)
def _place(grid: Grid, group: RowGroup) -> tuple[int, int]:
    """This thread's row group, and its split of their rows."""
    cluster = as_integer(quotient(as_tile(block_index()), group.by_splits))
    return cluster * (grid.threads // group.threads) + _group_in_block(
        grid, group
    ), block_index() - cluster * group.splits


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
    rank, steps = _rank(grid, group), ramp(grid.vectors) * group.threads * group.vec
    first = (split_index * len(steps) * group.threads + rank) * group.vec
    mask = ((steps < group.whole) | below(steps, group.width - first)) & _exists(grid, group, number)
    return Row(number, split_index, rank, first, steps, mask, exchanges, grid, group)


@cuda.jit(device=True, forceinline=True)
def _seek_row(view: View, row: Row) -> Cursor:
    start = seek(view, entry_of(row.grid, row.number), row.mask)
    return shifted(start, along(view.step, view.repeat, row.first, row.steps))


@cuda.jit(device=True, forceinline=True)
def _seek_input(view: View, row: Row, stage: int) -> Cursor:
    return arrived(view, _seek_row(view, row), row, stage)


@cuda.jit(device=True, forceinline=True)
def _start_sum(partial: View, row: Row) -> Sum:
    return Sum(zeros(_seek_row(partial, row)), partial)


@cuda.jit(device=True, forceinline=True)
def _finish_sum(total: Sum, row: Row, has_partial: bool) -> None:
    value, group = total.value, row.group
    for level in range(5):
        if group.threads <= 1 << level < group.threads * group.merged:
            value = value + shfl_xor(value, 1 << level)
    if has_partial and row.number % group.merged == 0:
        store(shifted(_seek_row(total.partial, row), row.number // group.merged * total.partial.pitch), value)
