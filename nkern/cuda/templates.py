"""The loops that every CUDA kernel runs in: map, fold, row, and row with sums over the rows."""

from typing import Any

from nkern.cuda.cursors import along, entry_of, only, quotient, seek, shifted
from nkern.cuda.lookahead import arrived, await_row, fetch_row, queue_row
from nkern.cuda.memory import run_bytes, store, zeros
from nkern.cuda.records import Cursor, Entry, Fold, Grid, Row, Sum, Sweep, Team, Tile, View
from nkern.cuda.reductions import open_exchange
from nkern.cuda.threads import block_index, shared_memory, swapped, sync_block, thread_index
from nkern.cuda.tile import as_integer, as_tile, below, each, inlined, ramp, where


@inlined
def run_map(body: Sweep, tail: Sweep | None, kernel: Any, extras: Any) -> None:
    """Call `kernel(*operands, *extras)` on every element. The tail is the columns that make no whole run."""
    if block_index() < body.blocks:
        _sweep(body, block_index(), kernel, extras)
    elif tail is not None:
        _sweep(tail, block_index() - body.blocks, kernel, extras)


@inlined
def _sweep(sweep: Sweep, block: int, kernel: Any, extras: Any) -> None:
    grid, bits = sweep.grid, sweep.team_bits
    number, member = block * grid.threads + thread_index() >> bits, thread_index() & (1 << bits) - 1
    entry, steps, exists = entry_of(grid, number), ramp(grid.runs) << bits, as_tile(number) < grid.count
    mask = below(steps, seek(sweep.room, entry, exists).address - member) & exists
    kernel(*(each(_seek_stretch, sweep.operands, (entry, member, steps, mask)) + extras))


@inlined
def _seek_stretch(view: View, entry: Entry, member: int, steps: Tile, mask: Tile) -> Cursor:
    return shifted(seek(view, entry, mask), along(view.step, None, member, steps))


@inlined
def run_folds(folds: tuple[Fold, ...], kernel: Any, extras: Any) -> None:
    """For each, call `kernel(x, y, *extras)`, which reduces the depth of `x`: on its slices, and on their results."""
    each(_fold, folds, (extras, kernel))


@inlined
def _fold(fold: Fold, extras: Any, kernel: Any) -> None:
    block, grid, slices = block_index() - fold.first_block, fold.sweep.grid, fold.slices
    if not 0 <= block < fold.sweep.blocks:
        return
    across, size = grid.threads // slices, run_bytes(fold.form)
    own, entry = thread_index() // across, entry_of(grid, block * across + thread_index() % across)
    x, y = each(seek, fold.sweep.operands, (entry, entry.number < grid.count))
    share = Cursor(x.address + own * x.pitch, x.mask, (x.depth - own + slices - 1) // slices, x.pitch * slices, x.form)
    place = as_tile(shared_memory() + thread_index() * size)
    results = Cursor(place, x.mask, min(slices, x.depth), across * size, fold.form)
    kernel(share, results, *extras)
    sync_block()
    if own == 0:
        kernel(results, y, *extras)


@inlined
def run_rows(grid: Grid, team: Team, teams: int | None, kernel: Any, inputs: Any, outputs: Any, extras: Any) -> None:
    """Call `kernel(row, *inputs, *outputs, *extras)` for each row, with a team for each. About `teams` run at once."""
    open_exchange(team)
    number, segment = _place(grid, team)
    row = _row(grid, team, number, segment, 0)
    if teams is not None:
        fetch_row(inputs, row, number + teams)
    kernel(row, *(each(_seek_row, inputs + outputs, (row,)) + extras))


@inlined
def run_summing_rows(
    grid: Grid, team: Team, teams: int, kernel: Any, inputs: Any, outputs: Any, parts: Any, extras: Any
) -> None:
    """As `run_rows`, but `teams` share the rows. The kernel takes and returns sums; a team or a few have a part."""
    open_exchange(team)
    own, segment = _place(grid, team)
    first = _row(grid, team, own, segment, 0)
    sums = each(_start_sum, parts, (first,))
    if team.queued:
        queue_row(inputs, first, own, 0)
    # Teams in one block must take the same turns, even where some have no row left.
    ahead, exchanges, slot = _team_in_block(grid, team), 0, 0
    leader = own - ahead
    while leader < grid.count:
        number = leader + ahead if ahead == 0 or own < teams else grid.count
        row = _row(grid, team, number, segment, exchanges)
        if team.queued:
            await_row(row)
            queue_row(inputs, row, number + teams, slot ^ 1)
        else:
            fetch_row(inputs, row, number + teams)
        cursors = each(_seek_input, inputs, (row, slot)) + each(_seek_row, outputs, (row,))
        sums = kernel(row, *(cursors + sums + extras))
        leader, exchanges, slot = leader + teams, exchanges + team.rounds, slot ^ 1
    each(_finish_sum, sums, (first, own < teams))


@inlined
def inside(row: Row, tile: Tile, fill: float) -> Tile:
    """`tile`, with `fill` in the runs that lie past the row's end."""
    return where(row.mask, tile, fill)


@inlined
def accumulated(row: Row, total: Sum | None, term: Tile) -> Sum | None:
    return each(_added, (total,), (row, term))[0]  # A test for None would make it an Optional, decided at run time.


@inlined
def _added(total: Sum, row: Row, term: Tile) -> Sum:
    return Sum(total.value + term if _exists(row.grid, row.team, row.number) else total.value, total.part)


@inlined
def store_once(row: Row, cursor: Cursor | None, tile: Tile) -> None:
    """Store to an operand that has one element for each row."""
    if cursor is not None:
        store(only(cursor, row.first + row.steps == 0), tile)


@inlined
def _place(grid: Grid, team: Team) -> tuple[int, int]:
    """This thread's team, and its segment of their rows."""
    group = as_integer(quotient(as_tile(block_index()), team.by_segments))
    return group * (grid.threads // team.threads) + _team_in_block(grid, team), block_index() - group * team.segments


@inlined
def _team_in_block(grid: Grid, team: Team) -> int:
    if team.across:
        return thread_index() % (grid.threads // team.threads)
    return thread_index() // team.threads if team.threads < grid.threads else 0


@inlined
def _member(grid: Grid, team: Team) -> int:
    if team.across:
        return thread_index() // (grid.threads // team.threads)
    return thread_index() % team.threads if team.threads < grid.threads else thread_index()


@inlined
def _exists(grid: Grid, team: Team, number: int) -> bool:
    return team.threads == grid.threads or number < grid.count


@inlined
def _row(grid: Grid, team: Team, number: int, segment: int, exchanges: int) -> Row:
    member, steps = _member(grid, team), ramp(grid.runs) * team.threads * team.lanes
    first = (segment * len(steps) * team.threads + member) * team.lanes
    mask = ((steps < team.whole) | below(steps, team.width - first)) & _exists(grid, team, number)
    return Row(number, segment, member, first, steps, mask, exchanges, grid, team)


@inlined
def _seek_row(view: View, row: Row) -> Cursor:
    start = seek(view, entry_of(row.grid, row.number), row.mask)
    return shifted(start, along(view.step, view.repeat, row.first, row.steps))


@inlined
def _seek_input(view: View, row: Row, slot: int) -> Cursor:
    return arrived(view, _seek_row(view, row), row, slot)


@inlined
def _start_sum(part: View, row: Row) -> Sum:
    return Sum(zeros(_seek_row(part, row)), part)


@inlined
def _finish_sum(total: Sum, row: Row, has_part: bool) -> None:
    value, team = total.value, row.team
    for level in range(5):
        if team.threads <= 1 << level < team.threads * team.merged:
            value = value + swapped(value, 1 << level)
    if has_part and row.number % team.merged == 0:
        store(shifted(_seek_row(total.part, row), row.number // team.merged * total.part.pitch), value)
