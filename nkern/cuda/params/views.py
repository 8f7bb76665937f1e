"""The tuples that map and row kernels take. Fields hold `nkern.jit.arguments` leaves on the host."""

from typing import Any, Literal, NamedTuple

from nkern.jit.arguments import Const

Tile = Any
"""In a kernel: one thread's `vectors` x `vec` numbers, in registers, with NumPy's operators and broadcasting."""

Space = Literal["data", "reused", "once", "ahead", "shared"]
"""How memory is read.

data      an op's data
reused    its parameters, which the L1 cache keeps
once      a matmul's weight, which must not push anything out of that cache
ahead     what should bring its neighbours into the L2 cache
shared    shared memory
"""


SPAN_PIECE = 32 << 10
"""Bytes of a Span, for one block."""
PIECE_BYTES = 8
"""Wider pieces take more registers than a layer norm has, and narrower ones more of the L1 cache's time."""
STAGES = 2
"""Rows that a row group has in shared memory, or on their way there. A third gained nothing."""
PLACES = 4
"""The most numbers that one pass of a row kernel reduces."""


class AccessSpec(NamedTuple):
    """What `load` and `store` need to know when compiling."""

    dtype: str
    arithmetic: str
    capability: int
    """Of the GPU, as 90 for 9.0."""
    vec: int = 1
    uniform: bool = False
    """Whether a vector is one stored element over again, and not `vec` neighbours."""
    space: Space = "data"
    interleaved: bool = False
    """Whether a vector holds both numbers of its pairs. Otherwise the second ones lie a pitch further on."""
    run: int = 1
    """In a ragged row: how many numbers of a Tile, all but its last, are moved together."""
    skewed: bool = False
    """Whether those runs may start anywhere, and so are cut from aligned pieces of `PIECE_BYTES`."""
    height: int = 0
    """If transposed or folded: how many vectors lie side by side. The numbers of each are then a pitch apart."""


class FastDivmod(NamedTuple):
    """A GPU has no divider, so a quotient is a product and a shift."""

    multiplier: Any
    shift: Any
    short: Any
    """Whether it serves only numbers below 2**31, in fewer instructions. Otherwise they may reach 2**62."""

    @classmethod
    def of(cls, divisor: int, limit: int = 1 << 62) -> "FastDivmod":
        """For numbers below `limit`."""
        shift, short = (divisor - 1).bit_length(), limit <= 1 << 31
        return cls((1 << (31 if short else 62) + shift) // divisor + 1, shift, Const(short))


class View(NamedTuple):
    """An operand, as the host describes it."""

    address: Any
    jumps: Any
    step: Any
    repeat: Any
    """A FastDivmod of the column, or None."""
    extra_size: Any
    pitch: Any
    spec: Any
    stages: Any = None
    slope: Any = Const(0)
    """What each column of a folded row adds to the address, or each vector of a stack."""


class Stages(NamedTuple):
    """The shared memory in which an input's next rows wait: `STAGES` stages of `nbytes` for each row group."""

    offset: Any
    nbytes: Any
    misalignments: Any
    """The bits below 16 that a row's address may have."""
    moves: Any
    """A Tag of how many times a thread moves 16 bytes of a row."""
    spec: Any


class Cursor(NamedTuple):
    """An operand, as a kernel gets it: the address of each of this thread's vectors."""

    address: Any
    mask: Any
    """Vectors outside it load as 0, and are not stored."""
    extra_size: Any
    pitch: Any
    spec: Any


class Grid(NamedTuple):
    """What the threads share out: `count` stretches of a map or `count` rows, on `ndim` axes."""

    count: Any
    ndim: Any
    spans: Any
    """FastDivmods: see `nkern.core.strides.jumps`."""
    threads: Any
    """In a block."""
    vectors: Any
    """A Tag of how many vectors a thread has."""


class Entry(NamedTuple):
    """One entry of a Grid."""

    number: Any
    quotients: Any
    """By each of the grid's spans, if it has several axes."""
    ndim: Any


class Sweep(NamedTuple):
    """Part of a map, and its blocks. Each entry of the grid is a stretch of a row, for one row group."""

    blocks: Any
    grid: Any
    group_bits: Any
    """A row group has `1 << group_bits` threads."""
    stacked: Any
    """Whether a thread's vectors are in successive rows, a `slope` apart, and not along one."""
    room: Any
    """A View whose address is how many vectors are left in the row, from the start of the stretch."""
    operands: Any
    waits: Any
    """Whether the kernel starts before the stream's earlier ones end, and waits once it has found its addresses."""


class ColumnReduction(NamedTuple):
    """A Sweep whose threads each reduce one of `splits` shares of K. Its blocks start at `first_block`."""

    sweep: Any
    first_block: Any
    splits: Any
    spec: Any
    """Of the shares' results, in shared memory."""
    single_spec: Any
    """The same for one number of them."""


class Span(NamedTuple):
    """Memory that a kernel has fetched before it starts."""

    address: Any
    nbytes: Any
    spec: Any


class Patches(NamedTuple):
    """Of folded rows, whose lines have `line` columns: a patch is a vector from each of `height` lines."""

    line: Any
    height: Any
    abreast: Any
    """How many neighbouring threads take patches of the same lines. The next ones go down."""
    down: Any
    by_down: Any


class RowGroup(NamedTuple):
    """The threads that hold one row: `threads` in each of `splits` blocks."""

    threads: Any
    vec: Any
    width: Any
    length: Any
    """The columns that a split's vectors cover."""
    step: Any
    """The columns from one of a thread's vectors to the next."""
    columns: Any
    """A function of `templates.columns`."""
    layout: Any
    """What that takes: the View whose alignment a ragged row follows, Patches, or None."""
    ragged: Any
    """Whether a Tile's last number is an edge's."""
    whole: Any
    """Vectors whose steps are below this lie inside the row for every thread, and need no mask."""
    reciprocal: Any
    """1 / width, as a Tile."""
    splits: Any
    by_splits: Any
    """The same, as a FastDivmod."""
    clustered: Any
    """Whether the splits run at once and share memory."""
    multi_launch: Any
    """Whether they take a launch a pass instead: see `RowTask.totals`."""
    current_pass: Any
    totals: Any
    all_splits: Any
    """Those that have a share in `totals`, which the last launch need not run."""
    passes: Any
    reach: Any
    """How many lanes of a warp gather the warps' shares: a power of two."""
    spec: Any
    """Of the numbers that warps pass through shared memory."""
    totals_spec: Any
    across: Any
    """Whether neighbouring threads are in neighbouring row groups, for rows that lie side by side."""
    queued: Any
    """Whether rows come by way of shared memory."""
    pooled: Any
    """Whether threads queue other elements than those that they load, and so must wait for one another."""
    merged: Any
    """How many row groups of a warp add their sums together, to write one partial."""


class Row(NamedTuple):
    """One thread's place in the row that it is working on."""

    number: Any
    split_index: Any
    rank: Any
    """The thread's index among its split's."""
    first: Any
    steps: Any
    """The thread's vectors start at columns `first + steps`."""
    mask: Any
    stop: Any
    """The column at which the row's whole vectors end."""
    exchanges: Any
    """How many passes this thread has been through on earlier rows."""
    grid: Any
    group: Any


class Outlets(NamedTuple):
    """Where a sum over rows goes."""

    partials: Any
    halves: Any
    """The spec of half a vector, where neighbouring threads swap halves to store them."""
    finished: Any
    """A View of the result, if it can be written in place of a lone partial."""


class Sum(NamedTuple):
    """A sum over rows, which stays in registers until the row group's last row is done."""

    value: Any
    outlets: Any
