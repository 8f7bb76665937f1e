"""The loops that every CUDA kernel runs in: map, row, and row with sums over the rows."""

from typing import Any

import numpy as np

from nkern.cuda.cursors import only, quotient, seek
from nkern.cuda.memory import prefetch, store, zeros
from nkern.cuda.records import Cursor, Grid, Row, Sum, Sweep, Team, Tile, View
from nkern.cuda.reductions import open_exchange
from nkern.cuda.threads import block_index, thread_index
from nkern.cuda.tile import as_integer, as_tile, each, inlined, ramp, where

_FAR = 1 << 30  # Past any block's share.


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
    kernel(*(each(seek, sweep.operands, (grid, first + steps, 0, _below(steps, grid.count - first))) + extras))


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
    """As `run_rows`, but `teams` share the rows. The kernel takes and returns sums, and each team has a part of them."""
    open_exchange(team)
    own, segment = _place(grid, team)
    sums = each(_start_sum, parts, (_row(grid, team, own, segment, 0), teams))
    # Teams in one warp must take the same turns, even where some have no row left.
    ahead, exchanges = thread_index() // team.threads, 0
    for leader in range(own - ahead, grid.count, teams):
        number = leader + ahead if own < teams else grid.count
        row = _row(grid, team, number, segment, exchanges)
        each(_fetch, inputs, (_row(grid, team, number + teams, segment, 0),))
        sums = kernel(row, *(each(_seek_row, inputs + outputs, (row,)) + sums + extras))
        exchanges += team.rounds
    each(_finish_sum, sums, ())


@inlined
def inside(row: Row, tile: Tile, fill: float) -> Tile:
    """`tile`, with `fill` in the runs that lie past the row's end."""
    return where(row.mask, tile, fill)


@inlined
def accumulated(row: Row, total: Sum | None, term: Tile) -> Sum | None:
    if total is None:
        return None
    return Sum(where(row.mask, total.value + term, total.value), total.cursor)


@inlined
def store_once(row: Row, cursor: Cursor | None, tile: Tile) -> None:
    """Store to an operand that has one element for each row."""
    if cursor is not None:
        store(only(cursor, row.columns == 0), tile)


@inlined
def _place(grid: Grid, team: Team) -> tuple[int, int]:
    """This thread's team, and its segment of their rows."""
    group = as_integer(quotient(as_tile(block_index()), team.by_segments))
    return group * (grid.threads // team.threads) + thread_index() // team.threads, block_index() - group * team.segments


@inlined
def _row(grid: Grid, team: Team, number: int, segment: int, exchanges: int) -> Row:
    member = thread_index() % team.threads
    steps = ramp(grid.runs) * team.threads * team.lanes
    first = (segment * len(steps) * team.threads + member) * team.lanes
    mask = _below(steps, team.width - first if number < grid.count else 0)
    return Row(number, segment, member, first + steps, mask, exchanges, grid, team)


@inlined
def _below(steps: Tile, limit: int) -> Tile:
    """`steps < limit`, in a way that lets the compiler compare 32 bits."""
    return steps < np.int32(min(max(limit, 0), _FAR))


@inlined
def _seek_row(view: View, row: Row) -> Cursor:
    return seek(view, row.grid, as_tile(row.number), row.columns, row.mask)


@inlined
def _fetch(view: View, row: Row) -> None:
    prefetch(_seek_row(view, row))


@inlined
def _start_sum(part: View, row: Row, teams: int) -> Sum:
    address = part.address + row.number * part.pitch + row.columns * part.step
    cursor = Cursor(address, (row.columns < row.team.width) & (row.number < teams), part.depth, part.pitch, part.form)
    return Sum(zeros(cursor), cursor)


@inlined
def _finish_sum(total: Sum) -> None:
    store(total.cursor, total.value)
