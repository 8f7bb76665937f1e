"""The tuples that map and row kernels take. Fields hold `nkern.jit.arguments` leaves on the host."""

from typing import Any, NamedTuple

from nkern.ir.operand import Access
from nkern.jit.arguments import Const

Vector = Any
"""In a kernel: some lanes of float32 or float64, with arithmetic operators."""
Vectors = tuple[Vector, ...]


class AccessSpec(NamedTuple):
    """What `load` and `store` need to know when compiling."""

    dtype: str
    access: Access
    lanes: int
    arithmetic: str
    padded: bool = False
    """Whether there is room for a whole Vector wherever one starts, so that `stop` can be ignored."""
    across: bool = False
    """Whether a Vector's lanes are neighbouring rows at one column. `access` and `stop` then speak of those."""
    interleaved: bool = False
    """Whether a Vector holds both numbers of its pairs. Otherwise the second ones lie a pitch further on."""
    words: bool = False
    """Whether `load` leaves bfloat16 numbers as they are, two to a lane: see `nkern.cpu.primitives.pairs`."""


class Line(NamedTuple):
    """An operand, which the template moves to the start of each row before it calls the kernel."""

    address: Any
    jumps: Any
    step: Any
    repeat: Any
    extra_size: Any
    pitch: Any
    stop: Any
    """Loads from this column on give 0, and stores are dropped."""
    spec: Any
    shift: Any = Const(0)
    """For a plane of a quantised matrix: 2**shift columns share an element."""


class Grid(NamedTuple):
    rows: Any
    width: Any
    spans: Any
    """Of the axes before the last: see `nkern.core.strides.jumps`."""
    lanes: Any
    share: Any
    """How many elements of a map, or how many rows, make a chunk."""


class Splits(NamedTuple):
    """How very wide rows are shared among threads: see `RowTask.totals`."""

    splits: Any
    length: Any
    split: Any
    current_pass: Any
    totals: Any
    long: Any
    """Whether a lane has more terms than it may add one after another."""


class Total(NamedTuple):
    """A sum of Vectors, which `+=` adds to: see `nkern.cpu.primitives.totals`."""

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
    folded: Any
    """Whether a block is the lines of one folded row."""


class Row(NamedTuple):
    """The columns of one row that a row kernel is to work on."""

    start: Any
    stop: Any
    number: Any
    split_index: Any
    reciprocal: Any
    """1 / width, as a Vector."""
    grid: Any
    splitting: Any
    across: Any
    """Whether this is a row for each lane, which leaves nothing to reduce at the end."""
    lines: Any
    """Or else, so many lanes have a line each of one folded row, and only its sums are joined."""
