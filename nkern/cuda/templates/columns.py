"""Which columns of its row each thread holds. Each way gives `first`, `steps`, `mask` and `stop` of a Row."""

from numba import cuda

from nkern.cuda.params.views import Grid, Patches, RowGroup, Tile, View
from nkern.cuda.primitives.cursors import entry_of, quotient, seek
from nkern.cuda.primitives.tile import as_integer, below, ramp, where

Columns = tuple[int, Tile, Tile, int]


@cuda.jit(device=True, forceinline=True)
def in_order(grid: Grid, group: RowGroup, _: None, number: int, split_index: int, rank: int) -> Columns:
    """Neighbouring threads hold neighbouring vectors."""
    first, steps = split_index * group.length + rank * group.vec, ramp(grid.vectors) * group.step
    return first, steps, (steps < group.whole) | below(steps, group.width - first), group.width


@cuda.jit(device=True, forceinline=True)
def ragged(grid: Grid, group: RowGroup, anchor: View, number: int, split_index: int, rank: int) -> Columns:
    """The same, from an aligned address inside the row. The columns before and after go one to a thread.

    A Tile then has vectors of one number: those of the aligned vectors, and the edge's last. Each edge is a vector
    long at least, so that an operand of another alignment can be read in wider pieces without leaving its row.
    Vectors past the end point at the first, so that they may be read all the same.
    """
    places, vec, size = ramp(grid.vectors), group.vec, anchor.step
    start = as_integer(seek(anchor, entry_of(grid, number), places >= 0).address)
    head = vec + (-start & vec * size - 1) // size
    thread, steps = split_index * group.threads + rank, places // vec * group.step
    # A cluster's splits take turns along the row, which leaves only a thread's last vector in doubt.
    first = head + (thread * vec if group.clustered else split_index * group.length + rank * vec)
    stop = head + (group.width - head & -vec) - vec
    edge, is_edge = thread if thread < head else thread - head + stop, places == len(places) - 1
    inside = (steps < group.whole) | below(steps, stop - first)
    steps = where(inside, steps, head - first) + places % vec
    return first, where(is_edge, edge - first, steps), where(is_edge, edge < group.width, inside), stop


@cuda.jit(device=True, forceinline=True)
def in_patches(grid: Grid, group: RowGroup, patches: Patches, number: int, split_index: int, rank: int) -> Columns:
    """Of a folded row, a thread holds vectors that lie above one another, which it can load either way."""
    places = ramp(grid.vectors)
    patch = (split_index * (len(places) // patches.height) + places // patches.height) * group.threads + rank
    along = quotient(patch // patches.abreast, patches.by_down)
    line = (patch // patches.abreast - along * patches.down) * patches.height + places % patches.height
    steps = line * patches.line + (along * patches.abreast + patch % patches.abreast) * group.vec
    return 0, steps, below(patch * (patches.height * group.vec), group.width), group.width
