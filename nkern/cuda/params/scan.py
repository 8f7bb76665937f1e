"""The tuples that scan kernels take. As in `nkern.cuda.params.views`, the host fills them with leaves."""

from typing import Any, NamedTuple

CHUNK = 8
"""Tokens whose loads are in flight together."""
KEYS, VALUES = 8, 4
"""A thread's share of a head's state."""
DRAWN_LOGITS = 8
"""Logits that a thread loads together."""
DIGIT_BITS = 3
"""Of its answer, that sampling finds in a pass over the logits."""


class SequenceWork(NamedTuple):
    """Work for `count` pairs of a sequence or a token, and one of `parts` heads or vectors of channels."""

    count: Any
    parts: Any
    """A Radix."""
    threads: Any
    table: Any
    """A Matrix: the packing's table or its marks. If None, each sequence has `length` tokens, which is a Radix."""
    length: Any


class HeadInput(NamedTuple):
    """An input of a head, on its way through shared memory, where it has a row for each token of a chunk."""

    matrix: Any
    written: Any
    read: Any
    layout: Any
    """What a thread reads of a row."""
    transform: Any


class Head(NamedTuple):
    """How a block's threads share a head."""

    chunk: Any
    state: Any
    y: Any
    """Layouts: of a chunk's vectors as they are loaded, of the state, and of a token's result."""
    reduce_width: Any
    """The neighbouring threads that hold the keys of the same values."""
    tokens: Any
    """Of a chunk."""
    buffer_bytes: Any


class Draw(NamedTuple):
    """A row of logits, which a block reads `span` at a time."""

    logits: Any
    columns: Any
    """A AxisLayout."""
    span: Any
    shares: Any
    """A Matrix in shared memory, with a row for each warp."""
    warps: Any
    digits: Any
    """A Tag of 1 to the base."""
