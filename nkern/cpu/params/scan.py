"""The tuples that the CPU's kernels take along sequences."""

from typing import Any, NamedTuple


class Batch(NamedTuple):
    """A `nkern.ir.scan.VarlenBatch`, with the addresses of its table and its marks."""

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
