"""The tuples that matmul kernels take. As in `nkern.cuda.params.views`, the host fills them with leaves."""

from typing import Any, NamedTuple

WARP_ROWS = 16
OUTLET_GROUPS = 2
"""Of boxes: a warp fills one while TMA empties the other."""

CHUNK_COLUMNS = 32
"""Hopper's warpgroups finish their sums this many columns at a time, as they have few registers to spare."""


class TileScheduler(NamedTuple):
    """A matmul cut into `count` work tiles, each a tile of `y` and a split of K.

    Work tiles count down a swizzle group, then along it, so that those which run together share their operands in L2.
    """

    count: Any
    heads: Any
    split_k: Any
    tiles: Any
    """Of one matrix."""
    swizzle_tiles: Any
    swizzle_height: Any
    whole_swizzles: Any
    last_height: Any
    """Of any swizzle group that follows the whole ones. All these but the two counts are Radixes."""
    tile_rows: Any
    tile_columns: Any
    k_per_split: Any
    size_k: Any


class WorkTile(NamedTuple):
    batch: Any
    head: Any
    k_split: Any
    row: Any
    column: Any
    start: Any
    stop: Any
    """Of K."""


class Epilogue(NamedTuple):
    matrices: Any
    """The bias, the residual and `y`."""
    activation: Any


class Factor(NamedTuple):
    """`x` or the weight, in Hopper's GEMM.

    TMA takes three times as long to make a line of zeros as to copy one. So a ragged last tile is copied from further
    back, and read from further into its stage. Whatever follows it there reaches only sums that are not stored.
    """

    tma: Any
    last_row: Any
    """The last at which a copy starts."""


class Boxed(NamedTuple):
    """A work tile's part of `y` or of the residual, in shared memory as boxes that lie side by side in the tile."""

    tma: Any
    spec: Any
    line_bytes: Any
    box_bytes: Any
    group: Any
    """How many boxes move together."""


class Outlet(NamedTuple):
    """Where TMA writes `y`, it does so from shared memory, while the warps go on to their next work tile."""

    y: Any
    residual: Any
    """Each group of its boxes takes a stage of the pipeline, after its work tile's last step."""
    box_vectors: Any
    """A Tag of how many of a thread's vectors lie in one box."""


class Shares(NamedTuple):
    """Sums that a block's warps each hold for a share of K, and add up in shared memory."""

    matrix: Any
    """In which each share is a split."""
    layout: Any
    count: Any
    threads: Any
    """Of the block."""
    holders: Any
    """The neighbouring threads that hold the same sums."""


class GemvLayout(NamedTuple):
    """How the threads of the GEMV share a work tile."""

    rows: Any
    columns: Any
    ks: Any
    """Layouts: of `x`'s rows, of the weight's, and of the first piece's k within the warp's."""
    pieces: Any
    """The k of each of the pieces that a thread has in flight together."""
    warp_span: Any
    """How much of K a warp covers in a turn."""
    sums: Any
    """A Tag of their shape."""
    shares: Any
    first_wave: Any
    early_bytes: Any
    """The blocks that start together, and how much of each weight row they fetch while earlier kernels finish."""


class SmemOperand(NamedTuple):
    """An operand of the GEMM, on its way through shared memory."""

    weights: Any
    """Even `x` is read as a dense weight."""
    layout: Any
    written: Any
    read: Any
    """The same shared memory, with the AccessSpec of each use."""
    fragments: Any
    """The ThreadLayout that a thread multiplies in one step."""


class Residency(NamedTuple):
    """The blocks of Hopper's GEMM, which stay until all the work tiles are done."""

    warpgroups: Any
    blocks: Any
    early_k: Any
    """How far into its weights a block fetches while earlier kernels finish."""
