"""The tuples that scan kernels take. As in `nkern.cuda.params.views`, the host fills them with leaves."""

from typing import Any, NamedTuple

CHUNK = 8
"""Tokens whose loads are in flight together."""
PIECE, PIECE_LANES, LANE_KEYS = 8, 16, 2
"""A thread's tokens between two checkpoints of a head's state, the threads that share them, and the keys of each."""
KEYS = PIECE_LANES * LANE_KEYS
"""Those of a block."""
SLAB = 16
"""Values of a head, that are in shared memory together."""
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


class Share(NamedTuple):
    """A Matrix, and a thread's layout in it. If it takes one of a kernel's results, `number` says which."""

    matrix: Any
    layout: Any
    number: Any = None


class HeadInput(NamedTuple):
    """An input of a head, on its way through shared memory, where it has a row for each token of a chunk."""

    matrix: Any
    written: Any
    read: Any
    """A Share: what a thread reads of a row."""
    reader: Any
    """The function that reads it, along the keys or along the values."""
    transform: Any


class Head(NamedTuple):
    """How `splits` blocks share a head: each has `columns` of its values."""

    chunk: Any
    """The layout of a chunk's vectors as they are loaded."""
    values: Any
    """A Tile with a vector for each of a thread's keys, as a Tag for `blank`."""
    value_lanes: Any
    """The neighbouring threads of a warp that hold the same keys. The others hold the other keys of their values."""
    splits: Any
    columns: Any
    tokens: Any
    """Of a chunk."""
    steps: Any
    """0, 1, ...: the tokens in one turn of the loop over a chunk, if that is unrolled."""
    backwards: Any
    interval: Any
    """The tokens from one checkpoint to the next."""
    buffer_bytes: Any


class Segments(NamedTuple):
    """So many sequences, cut into segments of so many tokens. Those are numbered as `VarlenBatch.chunks` says."""

    sequences: Any
    tokens: Any


class Join(NamedTuple):
    """How blocks carry states through segments of so many `tokens`."""

    tokens: Any
    groups: Any
    """A Radix: of a state's columns, each for one block."""
    backwards: Any
    written: Any
    read: Any
    """Shares of a block's columns, which are the rows of a buffer in shared memory."""
    columns: Any
    """A Tag of how many those are."""
    buffer_bytes: Any


class States(NamedTuple):
    """Shares: where a scan starts from, and where, if at all, it leaves its last state and its checkpoints."""

    first: Any
    last: Any
    checkpoints: Any
    diagonal: Any = None
    """If given, it starts from this times the identity, and `first` is not read."""


class Chunks(NamedTuple):
    """How blocks share the gradients along a head's keys, and how one uses its shared memory.

    Here and below, a pair is for the state and for its gradient. An edge is one of those between two pieces.
    """

    sequences: Any
    groups: Any
    """A Radix: of a head's keys, each for one block."""
    size: Any
    interval: Any
    """The tokens from one checkpoint to the next."""
    checkpoints: Any
    """A pair of Shares, for the threads of the Walk."""
    copies: Any
    """For each term's values, a Share of them and one of their place in a slab."""
    buffer_bytes: Any
    """Of one slab. There are two."""
    slab: Any
    walk: Any
    exchange: Any
    piece: Any


class Slab(NamedTuple):
    """What a warp multiplies, for the first of its two pieces: pairs of a Share, or of one for each term."""

    edges: Any
    product: Any
    """The function for its `sums + a @ b.T`."""
    rows: Any
    """The values, as an operand with a row for each token."""
    columns: Any
    """With a row for each value."""


class Walk(NamedTuple):
    """How threads carry the checkpoints through a chunk's `pieces`."""

    pieces: Any
    edges: Any
    decays: Any


class Exchange(NamedTuple):
    """A warp's Shares of what it trades with its pieces' threads."""

    sides: Any
    """A pair, with a row for each term and token: first their keys, and later the dot products with the edges."""
    both: Any
    gram: Any


class Piece(NamedTuple):
    """A thread's Shares of the same."""

    steps: Any
    """Its tokens."""
    terms: Any
    """The first row of each."""
    sides: Any
    both: Any
    decay: Any
    """From end to end."""
    row: Any
    column: Any
    diagonal: Any
    """These three are of the Gram matrix, whose rows are for the state's values."""


class Dots(NamedTuple):
    """What the gradients along the keys are made of, for each token and key: sums over the values.

    The state S before a token becomes `decay * S + sum_m keys[m] values[m]`, and the gradient G of the state after it
    becomes `decay * G + sum_m d_keys[m] d_values[m]`. All but `both` are tuples, with a Tile for each m.
    """

    past: Any
    """S times `d_values`."""
    future: Any
    """G times `values`."""
    both: Any
    """S times G."""
    now: Any
    """`values` times the first of `d_values`, which is the gradient of y."""


class Draw(NamedTuple):
    """A row of logits, which a block reads `span` at a time."""

    logits: Any
    columns: Any
    """An AxisLayout."""
    span: Any
    shares: Any
    """A Matrix in shared memory, with a row for each warp."""
    warps: Any
    digits: Any
    """A Tag of 1 to the base."""
