"""The tuples that CPU kernels take. Fields hold `nkern.jit.arguments` leaves on the host, and values in a kernel."""

from typing import Any, NamedTuple

from nkern.tasks import Access

Vector = Any
"""In a kernel: some lanes of float32 or float64, with arithmetic operators."""


class Form(NamedTuple):
    """What `load` and `store` need to know when compiling."""

    dtype: str
    access: Access
    lanes: int
    arithmetic: str
    padded: bool = False
    """Whether there is room for a whole Vector wherever one starts, so that `stop` can be ignored."""
    across: bool = False
    """Whether a Vector's lanes are neighbouring rows at one column. `access` and `stop` then speak of those."""


class Line(NamedTuple):
    """An operand, which the template moves to the start of each row before it calls the kernel."""

    address: Any
    jumps: Any
    step: Any
    repeat: Any
    depth: Any
    pitch: Any
    stop: Any
    """Loads from this column on give 0, and stores are dropped."""
    form: Any


class Grid(NamedTuple):
    rows: Any
    width: Any
    spans: Any
    """Of the axes before the last: see `nkern.strides.jumps`."""
    lanes: Any
    share: Any
    """How many elements of a map, or how many rows, make a chunk."""


class Cut(NamedTuple):
    """How very wide rows are shared among threads: see `Task.totals`."""

    segments: Any
    length: Any
    split: Any
    stage: Any
    totals: Any
    long: Any
    """Whether a lane has more terms than it may add one after another."""


class Total(NamedTuple):
    """A sum of Vectors, which `+=` adds to: see `nkern.cpu.totals`."""

    recent: Any
    earlier: Any
    terms: Any
    long: Any


class Bands(NamedTuple):
    """How blocks of `block_rows` neighbouring rows divide into bands of `lanes`."""

    count: Any
    in_block: Any
    block_rows: Any
    lanes: Any


class Row(NamedTuple):
    """The columns of one row that a row kernel is to work on."""

    start: Any
    stop: Any
    number: Any
    segment: Any
    reciprocal: Any
    """1 / width, as a Vector."""
    grid: Any
    cut: Any
    across: Any
    """Whether this is a row for each lane, which leaves nothing to reduce at the end."""


class Stored(NamedTuple):
    """A weight matrix, as Lines whose `pitch` leads from row to row."""

    parts: Any
    """What `decoder` takes. The first is the bulk of the matrix."""
    decoder: Any
    bits: Any
    """From one weight of the bulk to the next."""


class Factors(NamedTuple):
    """What turns the sums over an int8 matrix's bare codes into those over its weights."""

    ry: Any
    my: Any
    totals: Any
    offsets: Any


class Epilogue(NamedTuple):
    factors: Any
    bias: Any
    activation: Any
    parameter: Any
    residual: Any
    y: Any


class Blocking(NamedTuple):
    """How a product's results are cut up: into bands of `height` rows, and those into strips of `grain` columns."""

    heads: Any
    rows: Any
    columns: Any
    depth: Any
    height: Any
    grain: Any
    widest: Any
    """The most strips in a block."""
    strips: Any
    """In the whole product."""
    share: Any
    """How many strips make a chunk."""
    lanes: Any


class Block(NamedTuple):
    """The results that a product kernel is to sum, and which chunk's scratch it may use."""

    top: Any
    bottom: Any
    left: Any
    right: Any
    depth: Any
    chunk: Any


class Tile(NamedTuple):
    """The sums that a product kernel keeps in registers."""

    rows: Any
    """0, 1, 2 and so on, as are the `columns`: a loop over a tuple is unrolled."""
    columns: Any
    lanes: Any
    zeros: Any
    """A Vector for each sum."""
    step: Any
    """How many terms they gain before they go to memory."""


class Packing(NamedTuple):
    """The scratch in which `outer.packed` lays out its operands, and how."""

    inputs: Any
    numbers: Any
    """The `inputs` again, to be read one at a time."""
    pack: Any
    """The function that fills `pieces`."""
    pieces: Any
    panels: Any
    """The `pieces` again, to be read a tile's width at a time."""
    square: Any
    """0, 1, 2 and so on, for the lanes of `pieces`."""
    span: Any
    """How many columns' weights are packed at once."""
    ahead: Any
    """How many stored rows of the weight to fetch while a panel is in use."""


class Batch(NamedTuple):
    """A `nkern.scans.Packing`, with the addresses of its table and its marks."""

    count: Any
    length: Any
    table: Any
    marks: Any


class Heads(NamedTuple):
    """How a scan's `channels` divide into `count` heads of `size`. Only the last may be smaller."""

    count: Any
    size: Any
    channels: Any
    lanes: Any
    share: Any
    """How many pairs of a head and a sequence make a chunk."""


class Head(NamedTuple):
    """One head of one sequence, and the scratch that a scan kernel may use."""

    length: Any
    size: Any
    lanes: Any
    vectors: Any
    numbers: Any
    """The `vectors` again, to be read one at a time."""
    following: Any
    """The address of the state that the thread will want next."""
