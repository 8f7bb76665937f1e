"""The tuples that CUDA kernels take. Fields hold `nkern.jit.arguments` leaves on the host, and values in a kernel."""

from typing import Any, Literal, NamedTuple

from nkern.dtypes import BFLOAT16, FLOAT16
from nkern.jit.arguments import Fixed

Tile = Any
"""In a kernel: one thread's `runs` x `lanes` numbers, in registers, with NumPy's operators and broadcasting."""

Space = Literal["streamed", "reused", "once", "ahead", "shared"]
"""How memory is read.

streamed  an op's data
reused    its parameters, which the L1 cache keeps
once      a product's weight, which must not push anything out of that cache
ahead     what should bring its neighbours into the L2 cache
shared    shared memory
"""

PAIRS = {FLOAT16: "float16x2", BFLOAT16: "bfloat16x2"}
"""As a Form's arithmetic, these load two elements to a word, as the tensor cores take them."""
BYTE_BIAS = 2.0**15
QUEUED = 3
"""Turns' worth of codes that a warp of a streamed product has in shared memory, or on their way there."""

MAPS_PARAMETER = "nkern_maps"
MAP_BYTES, MAP_ALIGNMENT, MAPS = 128, 128, 2
"""A kernel that uses the copy engine has this many tensor maps before its words."""

AMPERE, HOPPER = 80, 90
"""Compute capabilities. The first brought bfloat16; the second clusters, a copy engine and overlapped launches."""

WARP = 32
PORTABLE_CLUSTER = 8
"""The most blocks in a cluster that every GPU with clusters allows."""
RUN_BYTES = 16
"""The widest load."""
SECTOR_BYTES = 32
SINK_BYTES = 4 * WARP
MAILBOX_BYTES = 8
SPAN_PIECE = 32 << 10
SLOTS = 2
"""Rows that a team has in shared memory, or on their way there. A third gained nothing."""
PLACES = 4
"""The most numbers that one round of a row kernel reduces."""


class Form(NamedTuple):
    """What `load` and `store` need to know when compiling."""

    dtype: str
    arithmetic: str
    capability: int
    """Of the GPU, as 90 for 9.0."""
    lanes: int = 1
    uniform: bool = False
    """Whether a run is one stored element over again, and not `lanes` neighbours."""
    space: Space = "streamed"


class Divisor(NamedTuple):
    """A GPU has no divider, so a quotient is a product and a shift."""

    multiplier: Any
    shift: Any
    short: Any
    """Whether it serves only numbers below 2**31, in fewer instructions. Otherwise they may reach 2**62."""

    @classmethod
    def of(cls, divisor: int, limit: int = 1 << 62) -> "Divisor":
        """For numbers below `limit`."""
        shift, short = (divisor - 1).bit_length(), limit <= 1 << 31
        return cls((1 << (31 if short else 62) + shift) // divisor + 1, shift, Fixed(short))


class View(NamedTuple):
    """An operand, as the host describes it."""

    address: Any
    jumps: Any
    step: Any
    repeat: Any
    """A Divisor of the column, or None."""
    depth: Any
    pitch: Any
    form: Any
    slots: Any = None


class Slots(NamedTuple):
    """The shared memory in which an input's next rows wait: `SLOTS` slots of `nbytes` for each team."""

    offset: Any
    nbytes: Any
    skews: Any
    """The bits below 16 that a row's address may have."""
    moves: Any
    """A Tag of how many times a thread moves 16 bytes of a row."""
    form: Any


class Cursor(NamedTuple):
    """An operand, as a kernel gets it: the address of each of this thread's runs."""

    address: Any
    mask: Any
    """Runs outside it load as 0, and are not stored."""
    depth: Any
    pitch: Any
    form: Any


class Grid(NamedTuple):
    """What the threads share out: `count` stretches of a map or `count` rows, on `rank` axes."""

    count: Any
    rank: Any
    spans: Any
    """Divisors: see `nkern.strides.jumps`."""
    threads: Any
    """In a block."""
    runs: Any
    """A Tag of how many runs a thread has."""


class Entry(NamedTuple):
    """One entry of a Grid."""

    number: Any
    quotients: Any
    """By each of the grid's spans, if it has several axes."""
    rank: Any


class Sweep(NamedTuple):
    """Part of a map, and how many blocks work on it. Each entry of the grid is a stretch of one row, for one team."""

    blocks: Any
    grid: Any
    team_bits: Any
    """A team has `1 << team_bits` threads."""
    room: Any
    """A View whose address is how many runs are left in the row, from the start of the stretch."""
    operands: Any


class Fold(NamedTuple):
    """A Sweep whose threads each reduce one of `slices` shares of the depth. Its blocks start at `first_block`."""

    sweep: Any
    first_block: Any
    slices: Any
    form: Any
    """Of the shares' results, in shared memory."""


class Span(NamedTuple):
    """Memory that a kernel has fetched before it starts."""

    address: Any
    nbytes: Any
    form: Any


class Team(NamedTuple):
    """The threads that hold one row: `threads` in each of `segments` blocks."""

    threads: Any
    lanes: Any
    width: Any
    whole: Any
    """Runs whose steps are below this lie inside the row for every thread, and need no mask."""
    reciprocal: Any
    """1 / width, as a Tile."""
    segments: Any
    by_segments: Any
    """The same, as a Divisor."""
    clustered: Any
    """Whether the segments run at once and share memory."""
    staged: Any
    """Whether they take a launch a round instead: see `Task.totals`."""
    stage: Any
    totals: Any
    rounds: Any
    reach: Any
    """How many lanes of a warp gather the warps' shares: a power of two."""
    form: Any
    """Of the numbers that warps pass through shared memory."""
    totals_form: Any
    across: Any
    """Whether neighbouring threads are in neighbouring teams, for rows that lie side by side."""
    queued: Any
    """Whether rows come by way of shared memory."""
    pooled: Any
    """Whether threads queue other elements than those that they load, and so must wait for one another."""
    merged: Any
    """How many teams of a warp add their sums together, to write one part."""


class Row(NamedTuple):
    """One thread's place in the row that it is working on."""

    number: Any
    segment: Any
    member: Any
    """The thread's index among its segment's."""
    first: Any
    steps: Any
    """The thread's runs start at columns `first + steps`."""
    mask: Any
    exchanges: Any
    """How many rounds this thread has been through on earlier rows."""
    grid: Any
    team: Any


class Sum(NamedTuple):
    """A sum over rows, which stays in registers until the team's last row is done."""

    value: Any
    part: Any
    """The View of where it then goes."""
