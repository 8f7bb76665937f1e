"""The tuples that matmul kernels take. As in `nkern.cuda.params.views`, the host fills them with leaves."""

from typing import Any, NamedTuple

BYTE_BIAS = 2.0**15
QUEUED = 3
"""Turns' worth of codes that a warp of a GEMV has in shared memory, or on their way there."""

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


class Weights(NamedTuple):
    """A weight, which is read as `decoder(n, k, codes, *by_row, *parts, *extras)`."""

    codes: Any
    """The Matrix that holds nearly all of it: a dense weight's values."""
    parts: Any
    decoder: Any
    by_row: Any
    """Vectors that the template loads once, and not at each k."""
    extras: Any


class Coding(NamedTuple):
    """What a decoder knows of a quantised weight, beside its parts."""

    block_size: Any
    levels: Any
    """A Tag."""
    byte_bias: Any
    """BYTE_BIAS, as a value that the compiler cannot see."""


class Epilogue(NamedTuple):
    matrices: Any
    """The bias, the residual and `y`."""
    activation: Any


class Queue(NamedTuple):
    """A warp's codes on their way through shared memory, which keeps more loads in flight than registers could."""

    stage: Any
    """A Matrix for one turn's."""
    stage_bytes: Any
    layout: Any
    sinks: Any
    """How far into a stage they lie, if the turn's scales and `x` are to be touched; otherwise 0."""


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
    reduce_width: Any
    """The neighbouring threads that each hold a share of the same sums."""
    layout: Any
    shares: Any
    """A Matrix in shared memory, in which each warp leaves its sums as a split."""
    threads: Any
    codes_per_byte: Any
    """Weights to an element of the codes."""
    first_wave: Any
    early_bytes: Any
    """The blocks that start together, and how much of each weight row they fetch while earlier kernels finish."""


class SmemOperand(NamedTuple):
    """An operand of the GEMM, on its way through shared memory."""

    matrix: Any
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
