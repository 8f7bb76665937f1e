"""The loops that every CUDA kernel runs in: map, row, and row with sums over the rows."""

from typing import Any

from nkern.cuda.cursors import along, only, quotient, seek, shifted
from nkern.cuda.memory import itemsize, prefetch, store, zeros
from nkern.cuda.records import Cursor, Grid, Row, Sum, Sweep, Team, Tile, View
from nkern.cuda.reductions import open_exchange
from nkern.cuda.threads import block_index, thread_index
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
    grid = sweep.grid
    steps = ramp(grid.runs) * grid.threads
    first = block * grid.threads * len(steps) + thread_index()
    kernel(*(each(seek, sweep.operands, (grid, first + steps, below(steps, grid.count - first))) + extras))


@inlined
def run_rows(grid: Grid, team: Team, kernel: Any, operands: Any, extras: Any) -> None:
    """Call `kernel(row, *operands, *extras)` for each row, with a team for each."""
    open_exchange(team)
    number, segment = _place(grid, team)
    row = _row(grid, team, number, segment, 0)
    kernel(row, *(each(_seek_row, operands, (row,)) + extras))


@inlined
def run_summing_rows(
    grid: Grid, team: Team, teams: int, kernel: Any, inputs: Any, outputs: Any, parts: Any, extras: Any
) -> None:
    """As `run_rows`, but `teams` share the rows. The kernel takes and returns sums; each team has its own part."""
    open_exchange(team)
    own, segment = _place(grid, team)
    sums = each(_start_sum, parts, (_row(grid, team, own, segment, 0),))
    # Teams in one warp must take the same turns, even where some have no row left.
    ahead, exchanges = _team_in_block(grid, team), 0
    leader = own - ahead
    while leader < grid.count:
        number = leader + ahead if ahead == 0 or own < teams else grid.count
        row = _row(grid, team, number, segment, exchanges)
        if row.member == 0 and number + teams < grid.count:
            each(_fetch, inputs, (row, number + teams))
        sums = kernel(row, *(each(_seek_row, inputs + outputs, (row,)) + sums + extras))
        leader, exchanges = leader + teams, exchanges + team.rounds
    if own < teams:
        each(_finish_sum, sums, (_row(grid, team, own, segment, 0),))


@inlined
def inside(row: Row, tile: Tile, fill: float) -> Tile:
    """`tile`, with `fill` in the runs that lie past the row's end."""
    return where(row.mask, tile, fill)


@inlined
def accumulated(row: Row, total: Sum | None, term: Tile) -> Sum | None:
    if total is None:
        return None
    return Sum(total.value + term if row.number < row.grid.count else total.value, total.part)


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
    return thread_index() // team.threads if team.threads < grid.threads else 0


@inlined
def _row(grid: Grid, team: Team, number: int, segment: int, exchanges: int) -> Row:
    member = thread_index() % team.threads
    steps = ramp(grid.runs) * team.threads * team.lanes
    first = (segment * len(steps) * team.threads + member) * team.lanes
    mask = below(steps, team.width - first) & (number < grid.count)
    return Row(number, segment, member, first, steps, mask, exchanges, grid, team)


@inlined
def _seek_row(view: View, row: Row) -> Cursor:
    start = seek(view, row.grid, as_tile(row.number), row.mask)
    return shifted(start, along(view.step, view.repeat, row.first, row.steps))


@inlined
def _fetch(view: View, row: Row, number: int) -> None:
    """Start bringing the team's next row into the L2 cache: memory is otherwise idle while this one is reduced."""
    team = row.team
    if view.step == itemsize(view.form) and view.jumps[0] != 0:
        length = min(len(row.steps) * team.threads * team.lanes, team.width - row.first)
        start = as_integer(seek(view, row.grid, as_tile(number), row.mask).address) + row.first * view.step
        prefetch(view.form, start, length * view.step)


@inlined
def _start_sum(part: View, row: Row) -> Sum:
    return Sum(zeros(_seek_row(part, row)), part)


@inlined
def _finish_sum(total: Sum, row: Row) -> None:
    store(shifted(_seek_row(total.part, row), row.number * total.part.pitch), total.value)
