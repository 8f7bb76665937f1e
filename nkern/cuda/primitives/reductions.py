"""Sums and maxima over a row: within each thread, across each warp, and then among the warps of the row group.

Every thread of the row group ends with the same bits, and the order of the additions depends on the shape alone.
"""

import math
from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import MBARRIER_BYTES, WARP
from nkern.cuda.params.views import PLACES, Cursor, Row, RowGroup, Tile
from nkern.cuda.primitives.cursors import only, shifted
from nkern.cuda.primitives.maths import exp, fma, greater, plus
from nkern.cuda.primitives.memory import itemsize, load, store, zeros
from nkern.cuda.primitives.threads import (
    cluster_arrive,
    cluster_wait,
    mbarrier_expect_tx,
    mbarrier_init,
    mbarrier_wait,
    shared_memory,
    shfl_xor,
    st_async,
    sync_block,
    thread_index,
)
from nkern.cuda.primitives.tile import as_tile, below, cut, filled, ramp, reduced, where
from nkern.ir.task import PASS_BYTES


@cuda.jit(device=True, forceinline=True)
def row_sums(row: Row, pass_index: int, terms: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """The sum of each of `terms` over the whole row, as the kernel's pass `pass_index`."""
    return cut(row_reduce(row, pass_index, reduced(plus, terms), plus, 0.0), 1)


@cuda.jit(device=True, forceinline=True)
def row_means(row: Row, pass_index: int, terms: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """They are rounded here for good, so that a kernel subtracts the very mean that it stores."""
    return cut(fma(row_reduce(row, pass_index, reduced(plus, terms), plus, 0.0), row.group.reciprocal, 0.0), 1)


@cuda.jit(device=True, forceinline=True)
def row_max(row: Row, pass_index: int, terms: Tile) -> Tile:
    return row_reduce(row, pass_index, reduced(greater, (terms,)), greater, -math.inf)


@cuda.jit(device=True, forceinline=True)
def row_mass(row: Row, pass_index: int, terms: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """The row's peak, the sum of `exp(x - peak)` over it, and other sums, from this thread's, all in one pass."""
    own = reduced(plus, terms)
    return cut(row_reduce(row, pass_index, own, _merged_masses, where(ramp(own) == 0, -math.inf, filled(own, 0.0))), 1)


@cuda.jit(device=True, forceinline=True)
def _merged_masses(a: Tile, b: Tile) -> Tile:
    a_peak, b_peak, place = cut(a, 1)[0], cut(b, 1)[0], ramp(a)
    factor = where(a_peak == b_peak, 1.0, exp(-abs(a_peak - b_peak)))
    mass = fma(where(a_peak < b_peak, a, b), factor, where(a_peak < b_peak, b, a))
    return where(place == 0, greater(a, b), where(place == 1, mass, a + b))


@cuda.jit(device=True, forceinline=True)
def open_exchange(group: RowGroup) -> None:
    """Get ready for the first pass. Nobody waits here, so that the row's loads can start."""
    if group.clustered:
        if thread_index() == 0:
            mbarrier_init(shared_memory(), 1)
            mbarrier_init(shared_memory() + MBARRIER_BYTES, 1)
        cluster_arrive()


@cuda.jit(device=True, forceinline=True)
def row_reduce(row: Row, pass_index: int, own: Tile, combine: Any, identity: Any) -> Tile:
    group = row.group
    if group.multi_launch and pass_index > group.current_pass:
        return own
    first = group.totals + (pass_index * row.grid.count + row.number) * group.all_splits * PASS_BYTES
    exists = (ramp(own) >= 0) & (row.number < row.grid.count)
    totals = Cursor(first + ramp(own) * itemsize(group.spec), exists, group.all_splits, PASS_BYTES, group.totals_spec)
    if group.multi_launch and pass_index < group.current_pass:
        own = _gather(totals, row.rank, group.threads, combine, identity)
    total = own if group.across else across_warp(own, group.threads, combine)
    if group.across and group.threads > 1:
        total = _gather(_exchange_across(row, pass_index, total), 0, 1, combine, identity)
        if group.clustered:
            total = _gather(_exchange_splits(row, pass_index, total), 0, 1, combine, identity)
    elif group.threads > WARP:
        shares = _exchange(row, row.exchanges + pass_index, total)
        reach = group.reach
        total = _gather(shares, row.rank & (reach - 1), reach, combine, identity)
        total = across_warp(total, reach, combine)
    if group.multi_launch and pass_index == group.current_pass and row.rank == 0:
        store(shifted(totals, row.split_index * PASS_BYTES), total)
    return total


@cuda.jit(device=True, forceinline=True)
def across_warp(tile: Tile, threads: int, combine: Any) -> Tile:
    """Combine among each `threads` neighbours, or the whole warp if that is fewer."""
    for level in range(5):
        if 1 << level < threads:
            tile = combine(tile, shfl_xor(tile, 1 << level))
    return tile


@cuda.jit(device=True, forceinline=True)
def _gather(shares: Cursor, first: int, step: int, combine: Any, identity: Any) -> Tile:
    """Combine every `step`th of the shares, from `first`."""
    total = filled(zeros(shares), identity)
    for skipped in range(0, shares.extra_size, step):
        share = only(shifted(shares, (first + skipped) * shares.pitch), first + skipped < shares.extra_size)
        total = combine(total, where(share.mask, load(share), identity))
    return total


@cuda.jit(device=True, forceinline=True)
def _exchange(row: Row, count: int, share: Tile) -> Cursor:
    """Give this warp's share to the row group, and wait for everyone's.

    Two buffers take turns. Nobody can write to one again before all have given their next share, and so have read it.
    """
    group, size = row.group, itemsize(row.group.spec)
    warp, lane, warps = row.rank >> 5, row.rank & (WARP - 1), group.threads // WARP
    entries = warps * group.splits if group.clustered else warps
    places = ((count & 1) * PLACES + ramp(share)) * entries * size
    shares = Cursor(shared_memory() + 2 * MBARRIER_BYTES + places, places >= 0, entries, size, group.spec)
    if group.clustered:
        own = shifted(shares, (row.split_index * warps + warp) * size)
        _broadcast(group, count, own, share, lane, entries)
    else:
        store(only(shifted(shares, warp * size), lane == 0), share)
        sync_block()
    return shares


@cuda.jit(device=True, forceinline=True)
def _exchange_across(row: Row, count: int, share: Tile) -> Cursor:
    """The same where a warp's threads are in different row groups, and so each has a share to give."""
    group, size, groups = row.group, itemsize(row.group.spec), row.grid.threads // row.group.threads
    places = ((count & 1) * PLACES + ramp(share)) * row.grid.threads * size
    first = shared_memory() + 2 * MBARRIER_BYTES + thread_index() % groups * size
    shares = Cursor(first + places, places >= 0, group.threads, groups * size, group.spec)
    store(shifted(shares, row.rank * shares.pitch), share)
    sync_block()
    return shares


@cuda.jit(device=True, forceinline=True)
def _exchange_splits(row: Row, count: int, share: Tile) -> Cursor:
    """What follows that in a cluster: each block gives the others a share for each of its row groups."""
    group, size, groups = row.group, itemsize(row.group.spec), row.grid.threads // row.group.threads
    places = (2 * PLACES * row.grid.threads + ((count & 1) * PLACES + ramp(share)) * group.splits * groups) * size
    first = shared_memory() + 2 * MBARRIER_BYTES + thread_index() % groups * size
    shares = Cursor(first + places, places >= 0, group.splits, groups * size, group.spec)
    _broadcast(group, count, shifted(shares, row.split_index * shares.pitch), share, row.rank, group.splits * groups)
    return shares


@cuda.jit(device=True, forceinline=True)
def _broadcast(group: RowGroup, count: int, place: Cursor, share: Tile, block: int, entries: int) -> None:
    """Post `share` to `place` in one of the cluster's blocks, if there is such a one, and wait for `entries` here."""
    mbarrier = shared_memory() + (count & 1) * MBARRIER_BYTES
    if count == 0:
        cluster_wait()
    if thread_index() == 0:
        mbarrier_expect_tx(mbarrier, entries * len(share) * itemsize(group.spec))
    if block < group.splits:
        st_async(place.address, share, mbarrier, block)
    mbarrier_wait(mbarrier, count >> 1 & 1)


@cuda.jit(device=True, forceinline=True)
def summed(x: Cursor, batch: int) -> Tile:
    """The sum over K of `x`, with `batch` loads in flight together."""
    total, first = zeros(x), 0
    while first < x.extra_size:
        for i in range(batch):
            total += load(only(shifted(x, (first + i) * x.pitch), below(as_tile(i), x.extra_size - first)))
        first += batch
    return total
