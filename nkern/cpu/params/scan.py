"""The tuples that the CPU's kernels take along sequences."""

from typing import Any, NamedTuple

CHECKPOINT = 32
"""Tokens from one checkpoint of a state to the next. So many states of a head of 64 stay in an L2 cache."""
NOTES = 3
"""Rows that a token has after its inputs and the gradient of y, for what the kernels work out on the way."""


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


class Replayed(NamedTuple):
    """One head of one sequence in a backward pass."""

    size: Any
    lanes: Any
    register: Any
    """The lanes of one register, and the spec of a Line of scratch with so many."""


class Replay(NamedTuple):
    """The scratch of a backward pass. A state there is `rows` rows of whole Vectors."""

    rows: Any
    states: Any
    """The state before each token of a chunk and after the last, and then its gradient."""
    tokens: Any
    """`token_rows` for each token of a chunk, and as many for the gradients of one."""
    token_rows: Any
    """A tuple of their numbers."""
    checkpoints: Any
    register: Any
