"""The loops that run a kernel on every element, or down every column."""

from typing import Any

from numba import cuda

from nkern.cuda.params.views import ColumnReduction, Cursor, Entry, Sweep, Tile, View
from nkern.cuda.primitives.cursors import along, entry_of, seek, shifted
from nkern.cuda.primitives.memory import vector_bytes
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block, thread_index
from nkern.cuda.primitives.tile import as_tile, below, ramp, static_map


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
    entry, steps, exists = entry_of(grid, number), ramp(grid.vectors) << bits, as_tile(number) < grid.count
    mask = below(steps, seek(sweep.room, entry, exists).address - rank) & exists
    kernel(*(static_map(_seek_stretch, sweep.operands, (entry, rank, steps, mask)) + extras))


@cuda.jit(device=True, forceinline=True)
def _seek_stretch(view: View, entry: Entry, rank: int, steps: Tile, mask: Tile) -> Cursor:
    return shifted(seek(view, entry, mask), along(view.step, None, rank, steps))


@cuda.jit(device=True, forceinline=True)
def run_reductions(reductions: tuple[ColumnReduction, ...], kernel: Any, extras: Any) -> None:
    """For each, call `kernel(x, y, *extras)`, which reduces K of `x`: on its splits, and on their results."""
    static_map(_reduce, reductions, (extras, kernel))


@cuda.jit(device=True, forceinline=True)
def _reduce(reduction: ColumnReduction, extras: Any, kernel: Any) -> None:
    block, grid, splits = block_index() - reduction.first_block, reduction.sweep.grid, reduction.splits
    if not 0 <= block < reduction.sweep.blocks:
        return
    across, size = grid.threads // splits, vector_bytes(reduction.spec)
    own, entry = thread_index() // across, entry_of(grid, block * across + thread_index() % across)
    x, y = static_map(seek, reduction.sweep.operands, (entry, entry.number < grid.count))
    share = Cursor(
        x.address + own * x.pitch, x.mask, (x.extra_size - own + splits - 1) // splits, x.pitch * splits, x.spec
    )
    place = as_tile(shared_memory() + thread_index() * size)
    results = Cursor(place, x.mask, min(splits, x.extra_size), across * size, reduction.spec)
    kernel(share, results, *extras)
    sync_block()
    if own == 0:
        kernel(results, y, *extras)
