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
