"""Sums and maxima over a row: within each thread, across each warp, and then among the warps of the team.

Every thread of the team ends with the same bits, and the order of the additions depends on the shape alone.
"""

import math
from typing import Any

from nkern.cuda.cursors import only, shifted
from nkern.cuda.maths import fma, greater, plus
from nkern.cuda.memory import itemsize, load, store, zeros
from nkern.cuda.records import MAILBOX_BYTES, PLACES, WARP, Cursor, Row, Team, Tile
from nkern.cuda.threads import (
    await_cluster,
    await_mailbox,
    expect_bytes,
    join_cluster,
    open_mailbox,
    post,
    shared_memory,
    swapped,
    sync_block,
    thread_index,
)
from nkern.cuda.tile import cut, filled, folded, inlined, ramp, where
from nkern.tasks import ROUND_BYTES


@inlined
def row_sums(row: Row, turn: int, terms: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """The sum of each of `terms` over the whole row, as the kernel's round `turn`."""
    return cut(_reduce(row, turn, folded(plus, terms), plus, 0.0), 1)


@inlined
def row_means(row: Row, turn: int, terms: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """They are rounded here for good, so that a kernel subtracts the very mean that it stores."""
    return cut(fma(_reduce(row, turn, folded(plus, terms), plus, 0.0), row.team.reciprocal, 0.0), 1)


@inlined
def row_max(row: Row, turn: int, terms: Tile) -> Tile:
    return _reduce(row, turn, folded(greater, (terms,)), greater, -math.inf)


@inlined
def open_exchange(team: Team) -> None:
    """Get ready for the first round. Nobody waits here, so that the row's loads can start."""
    if team.clustered:
        if thread_index() == 0:
            open_mailbox(shared_memory(), 1)
            open_mailbox(shared_memory() + MAILBOX_BYTES, 1)
        join_cluster()


@inlined
def _reduce(row: Row, turn: int, own: Tile, combine: Any, identity: float) -> Tile:
    team = row.team
    if team.staged and turn > team.stage:
        return own
    first = team.totals + (turn * row.grid.count + row.number) * team.segments * ROUND_BYTES
    exists = (ramp(own) >= 0) & (row.number < row.grid.count)
    totals = Cursor(first + ramp(own) * itemsize(team.form), exists, team.segments, ROUND_BYTES, team.totals_form)
    if team.staged and turn < team.stage:
        own = _gather(totals, row.member, team.threads, combine, identity)
    total = own if team.across else across_warp(own, team.threads, combine)
    if team.across and team.threads > 1:
        total = _gather(_exchange_across(row, turn, total), 0, 1, combine, identity)
        if team.clustered:
            total = _gather(_exchange_segments(row, turn, total), 0, 1, combine, identity)
    elif team.threads > WARP:
        shares = _exchange(row, row.exchanges + turn, total)
        reach = team.reach
        total = _gather(shares, row.member & (reach - 1), reach, combine, identity)
        total = across_warp(total, reach, combine)
    if team.staged and turn == team.stage and row.member == 0:
        store(shifted(totals, row.segment * ROUND_BYTES), total)
    return total


@inlined
def across_warp(tile: Tile, threads: int, combine: Any) -> Tile:
    """Combine among each `threads` neighbours, or the whole warp if that is fewer."""
    for level in range(5):
        if 1 << level < threads:
            tile = combine(tile, swapped(tile, 1 << level))
    return tile


@inlined
def _gather(shares: Cursor, first: int, step: int, combine: Any, identity: float) -> Tile:
    """Combine every `step`th of the shares, from `first`."""
    total = filled(zeros(shares), identity)
    for skipped in range(0, shares.depth, step):
        share = only(shifted(shares, (first + skipped) * shares.pitch), first + skipped < shares.depth)
        total = combine(total, where(share.mask, load(share), identity))
    return total


@inlined
def _exchange(row: Row, count: int, share: Tile) -> Cursor:
    """Give this warp's share to the team, and wait for everyone's.

    Two buffers take turns. Nobody can write to one again before all have given their next share, and so have read it.
    """
    team, size = row.team, itemsize(row.team.form)
    warp, lane, warps = row.member >> 5, row.member & (WARP - 1), team.threads // WARP
    entries = warps * team.segments if team.clustered else warps
    places = ((count & 1) * PLACES + ramp(share)) * entries * size
    shares = Cursor(shared_memory() + 2 * MAILBOX_BYTES + places, places >= 0, entries, size, team.form)
    if team.clustered:
        own = shifted(shares, (row.segment * warps + warp) * size)
        _broadcast(team, count, own, share, lane, entries)
    else:
        store(only(shifted(shares, warp * size), lane == 0), share)
        sync_block()
    return shares


@inlined
def _exchange_across(row: Row, count: int, share: Tile) -> Cursor:
    """The same where a warp's threads are in different teams, and so each has a share to give."""
    team, size, teams = row.team, itemsize(row.team.form), row.grid.threads // row.team.threads
    places = ((count & 1) * PLACES + ramp(share)) * row.grid.threads * size
    first = shared_memory() + 2 * MAILBOX_BYTES + thread_index() % teams * size
    shares = Cursor(first + places, places >= 0, team.threads, teams * size, team.form)
    store(shifted(shares, row.member * shares.pitch), share)
    sync_block()
    return shares


@inlined
def _exchange_segments(row: Row, count: int, share: Tile) -> Cursor:
    """What follows that in a cluster: each block gives the others a share for each of its teams."""
    team, size, teams = row.team, itemsize(row.team.form), row.grid.threads // row.team.threads
    places = (2 * PLACES * row.grid.threads + ((count & 1) * PLACES + ramp(share)) * team.segments * teams) * size
    first = shared_memory() + 2 * MAILBOX_BYTES + thread_index() % teams * size
    shares = Cursor(first + places, places >= 0, team.segments, teams * size, team.form)
    _broadcast(team, count, shifted(shares, row.segment * shares.pitch), share, row.member, team.segments * teams)
    return shares


@inlined
def _broadcast(team: Team, count: int, place: Cursor, share: Tile, block: int, entries: int) -> None:
    """Post `share` to `place` in one of the cluster's blocks, if there is such a one, and wait for `entries` here."""
    mailbox = shared_memory() + (count & 1) * MAILBOX_BYTES
    if count == 0:
        await_cluster()
    if thread_index() == 0:
        expect_bytes(mailbox, entries * len(share) * itemsize(team.form))
    if block < team.segments:
        post(place.address, share, mailbox, block)
    await_mailbox(mailbox, count >> 1 & 1)
