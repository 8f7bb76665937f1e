"""The loops that run a kernel on every element, or down every column."""

from typing import Any

from numba import cuda

from nkern.cuda.params.views import ColumnReduction, Cursor, Entry, Sweep, Tile, View
from nkern.cuda.primitives.cursors import along, entry_of, seek, shifted
from nkern.cuda.primitives.memory import itemsize, vector_bytes
from nkern.cuda.primitives.threads import block_index, pdl_wait, shared_memory, sync_block, thread_index
from nkern.cuda.primitives.tile import as_integer, as_tile, below, ramp, static_map


@cuda.jit(device=True, forceinline=True)
def run_map(body: Sweep, tail: Sweep | None, kernel: Any, extras: Any) -> None:
    """Call `kernel(*operands, *extras)` on every element. The tail is the columns that make no whole vector."""
    if block_index() < body.blocks:
        _sweep(body, block_index(), kernel, extras)
    elif tail is not None:
        _sweep(tail, block_index() - body.blocks, kernel, extras)


@cuda.jit(device=True, forceinline=True)
def _sweep(sweep: Sweep, block: int, kernel: Any, extras: Any) -> None:
    grid, bits = sweep.grid, sweep.group_bits
    number, rank = block * grid.threads + thread_index() >> bits, thread_index() & (1 << bits) - 1
    entry, places, exists = entry_of(grid, number), ramp(grid.vectors), as_tile(number) < grid.count
    steps = places * (1 - sweep.stacked) << bits
    mask = below(steps, seek(sweep.room, entry, exists).address - rank) & exists
    cursors = static_map(_seek_stretch, sweep.operands, (entry, rank, steps, mask))
    if sweep.waits:
        pdl_wait()
    kernel(*(cursors + extras))


@cuda.jit(device=True, forceinline=True)
def _seek_stretch(view: View, entry: Entry, rank: int, steps: Tile, mask: Tile) -> Cursor:
    return shifted(seek(view, entry, mask), along(view.step, None, rank, steps) + ramp(steps) * view.slope)


@cuda.jit(device=True, forceinline=True)
def run_reductions(reductions: tuple[ColumnReduction, ...], kernel: Any, extras: Any) -> None:
    """For each, call `kernel(x, y, *extras)`, which reduces K of `x`: on its splits, and on their results."""
    static_map(_reduce, reductions, (extras, kernel))


@cuda.jit(device=True, forceinline=True)
def _reduce(reduction: ColumnReduction, extras: Any, kernel: Any) -> None:
    block, sweep, splits = block_index() - reduction.first_block, reduction.sweep, reduction.splits
    if not 0 <= block < sweep.blocks:
        return
    grid, size, item = sweep.grid, vector_bytes(reduction.spec), itemsize(reduction.spec)
    across = grid.threads // splits
    own, entry = thread_index() // across, entry_of(grid, block * across + thread_index() % across)
    x, y = static_map(seek, sweep.operands, (entry, entry.number < grid.count))
    count = as_integer(as_tile(x.extra_size - own + splits - 1) // splits)
    share = Cursor(x.address + own * x.pitch, x.mask, count, x.pitch * splits, x.spec)
    place = as_tile(shared_memory() + thread_index() % across * size)
    results = Cursor(place, x.mask, min(splits, x.extra_size), across * size, reduction.single_spec)
    if sweep.waits:
        pdl_wait()
    kernel(share, Cursor(place + own * results.pitch, x.mask, 1, 0, reduction.spec), *extras)
    sync_block()
    while own < size // item:  # A thread for each column of a vector, as the rest would idle.
        kernel(shifted(results, own * item), shifted(y, own * itemsize(y.spec)), *extras)
        own += splits
