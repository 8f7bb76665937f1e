"""The tuples that the CPU's attention kernels take."""

from typing import Any, NamedTuple

KEYS = 96
"""In a block: a multiple of a register tile's rows and a register's lanes. Their scores fit the first-level cache."""
MARGIN = 16
"""Rows to leave after those of a matrix in scratch, for a register tile or a square that hangs over its edge."""
FEW_ROWS = 16
"""A sequence with no more rows than this is decoded. A row is a query and one head of a group."""


class Indices(NamedTuple):
    """A matrix of integers of `size` bytes. That is 0 for an absent one, so that one kernel serves every batch."""

    address: Any
    pitch: Any
    step: Any
    size: Any


class Paging(NamedTuple):
    table: Any
    lengths: Any
    pages: Any
    page_size: Any
    capacity: Any


class Batch(NamedTuple):
    """The sequences of a task. `queries` and `keys` are the lengths of its arrays' second axes."""

    count: Any
    queries: Any
    keys: Any
    sequences: Any
    paging: Any
    before: Any
    after: Any
    kv_heads: Any
    group: Any
    size: Any
    value_size: Any


class Sequence(NamedTuple):
    entry: Any
    first: Any
    """Where its queries start, on the arrays' first two axes."""
    queries: Any
    keys: Any
    slot: Any


class Mask(NamedTuple):
    entries: Any
    is_bool: Any
    is_shift: Any


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    is_capped: Any
    masks: Any
    """The mask and then the shift, or None for either."""


class Scratch(NamedTuple):
    """A thread's matrix, as three Lines: to move a Vector, a register, or one number to or from every lane."""

    vectors: Any
    pieces: Any
    numbers: Any


class Workspace(NamedTuple):
    wide: Any
    """Scratch whose rows hold a head's channels, or a block's keys."""
    panels: Any
    """Scratch whose rows are one Vector, with a lane for each of a tile's rows."""
    tile: Any
    square: Any
    """0, 1, 2 and so on, for the lanes of a register."""


class Shares(NamedTuple):
    """How the work is cut into `items`, for `chunks` threads. The threads' number changes no bits."""

    items: Any
    chunks: Any
    splits: Any
    extent: Any
    """An item's rows; in decoding, its heads."""


class Gradients(NamedTuple):
    grad: Any
    grad_lse: Any
    d_q: Any
    d_k: Any
    d_v: Any
    """These two are partial sums, with a third jump from split to split."""
