"""The tuples that product kernels take. As in `nkern.cuda.records`, the host fills them with leaves."""

from typing import Any, NamedTuple

GROUP = 128
"""The threads that multiply together on Hopper."""
BOX = 64
"""How many rows they take, and how deep each of their steps goes."""
BOX_BYTES = 2 * BOX * BOX
CHUNK_COLUMNS = 32
"""They finish their sums this many columns at a time, as they have few registers to spare."""


class Matrix(NamedTuple):
    address: Any
    jumps: Any
    """To the next batch, head and slice."""
    pitch: Any
    step: Any
    rows: Any
    columns: Any
    """Beyond these, loads give 0 and stores do nothing. None is no limit."""
    form: Any


class Digit(NamedTuple):
    """A term of a thread's first index: `thread // span % count * stride`."""

    span: Any
    count: Any
    stride: Any


class Spread(NamedTuple):
    """The indices that each thread holds along one axis: the sum of its digits, plus a Tag of a step for each run."""

    low: Any
    high: Any
    steps: Any


class Place(NamedTuple):
    """This thread's indices, `first + steps`. Kept apart, the steps become constants in its loads and stores."""

    first: Any
    steps: Any


class Patch(NamedTuple):
    """The runs that each thread holds of a tile, as two Spreads."""

    rows: Any
    columns: Any


class Radix(NamedTuple):
    size: Any
    divisor: Any


class Work(NamedTuple):
    """A product cut into `count` jobs, each a tile of `y` and a slice of the depth.

    Jobs count down a band of tiles, then along it, so that those which run together share their operands in L2.
    """

    count: Any
    heads: Any
    slices: Any
    tiles: Any
    """Of one matrix."""
    band_tiles: Any
    band_height: Any
    whole_bands: Any
    last_height: Any
    """Of any band that follows the whole ones. All these but the two counts are Radixes."""
    tile_rows: Any
    tile_columns: Any
    slice_depth: Any
    depth: Any


class Job(NamedTuple):
    batch: Any
    head: Any
    slice: Any
    row: Any
    column: Any
    start: Any
    stop: Any
    """Of the depth."""


class Weights(NamedTuple):
    """A weight, which is read as `decoder(n, k, codes, *by_row, *parts, *extras)`."""

    codes: Any
    """The Matrix that holds nearly all of it: a dense weight's values."""
    parts: Any
    decoder: Any
    by_row: Any
    """Vectors that the template loads once, and not at each depth."""
    extras: Any


class Epilogue(NamedTuple):
    matrices: Any
    """The bias, the residual and `y`."""
    activation: Any


class Queue(NamedTuple):
    """A warp's codes on their way through shared memory, which keeps more loads in flight than registers could."""

    slot: Any
    """A Matrix for one turn's."""
    slot_bytes: Any
    patch: Any
    sinks: Any
    """How far into a slot they lie, if the turn's scales and `x` are to be touched; otherwise 0."""


class Stream(NamedTuple):
    """How the threads of the streamed template share a job."""

    rows: Any
    columns: Any
    depths: Any
    """Spreads: of `x`'s rows, of the weight's, and of the first piece's depth within the warp's."""
    pieces: Any
    """The depths of the pieces that a thread has in flight together."""
    warp_span: Any
    """The depth that a warp covers in a turn."""
    sums: Any
    """A Tag of their shape."""
    sharers: Any
    """The neighbouring threads that each hold a share of the same sums."""
    patch: Any
    shares: Any
    """A Matrix in shared memory, in which each warp leaves its sums as a slice."""
    threads: Any
    packing: Any
    """Weights to an element of the codes."""
    first_wave: Any
    early_bytes: Any
    """The blocks that start together, and how much of each weight row they fetch while earlier kernels finish."""


class Staging(NamedTuple):
    """An operand of the tiled template, on its way through shared memory."""

    matrix: Any
    patch: Any
    written: Any
    read: Any
    """The same shared memory, with the Form of each use."""
    fragments: Any
    """The Patch that a thread multiplies in one step."""


class Feed(NamedTuple):
    """An operand of the piped template, which the copy engine brings in `boxes` boxes a stage."""

    map: Any
    offset: Any
    boxes: Any
    transposed: Any
    batches: Any
    heads: Any
    """0 where the operand is broadcast, and otherwise 1."""


class Ring(NamedTuple):
    """Stages of shared memory, and after them two mailboxes for each: whether it is full, and whether it is free."""

    stages: Any
    stage_bytes: Any
    groups: Any
    blocks: Any
    early_depth: Any
    """How far into its weights a block fetches while earlier kernels finish."""
