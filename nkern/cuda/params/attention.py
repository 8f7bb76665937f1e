"""The tuples that attention kernels take. As in `nkern.cuda.params.views`, the host fills them with leaves.

A block keeps the rows of a tile of scores, and steps along its columns. Rows are queries and columns are keys, except
in the kernel for the gradients of k and v, where they change places.
"""

from typing import Any, NamedTuple

MERGE_LANES = 8
"""The neighbouring threads that share the splits of the same results."""


class Pages(NamedTuple):
    table: Any
    lengths: Any
    """Matrices with a row for each slot."""
    count: Any
    size: Any
    """A Radix."""
    capacity: Any


class Batch(NamedTuple):
    table: Any
    """A Matrix of `count` packed sequences, or None with a count of 1."""
    count: Any
    queries: Any
    keys: Any
    """Of each sequence if there is no table, and otherwise of them all."""
    pages: Any


class Sequence(NamedTuple):
    batch: Any
    """0 if it is packed."""
    number: Any
    first: Any
    """Its entry in the table and its first row, both 0 if it is not."""
    slot: Any
    queries: Any
    keys: Any


class Schedule(NamedTuple):
    """Attention cut into work tiles: of some rows of one sequence and head, and one split of their columns."""

    order: Any
    """A TileScheduler whose rows are the heads of all the dense batches, and whose columns are `tiles`."""
    tiles: Any
    heads: Any
    stacked: Any
    """How many query heads have their rows in one tile, token after token. `heads` counts each such stack once."""
    group: Any
    """How many of those read one head of k and v."""
    splits: Any
    """These four are Radixes."""
    tile_rows: Any
    tile_columns: Any
    by_keys: Any
    before: Any
    after: Any
    """The band: how many columns a row sees on each side of its own position."""
    batch: Any


class Work(NamedTuple):
    sequence: Any
    head: Any
    split: Any
    row: Any
    row_stop: Any
    low: Any
    high: Any
    columns: Any
    """The row of token t sees the columns from `t + low` up to `t + high`, of these."""
    start: Any
    stop: Any
    """The columns to step through."""
    clear_start: Any
    clear_stop: Any
    """Those that every row sees."""


class Scoring(NamedTuple):
    """From the products of q and k to logits. Unless `exact`, they are left as they are, to be scaled as exponents."""

    exact: Any
    scale: Any
    cap: Any
    """The softcap and its reciprocal, or None."""
    factor: Any
    """From logits to exponents of 2."""
    slack: Any
    """How far a logit may pass its row's peak before that is raised, and the row's sums are rescaled."""
    bias: Any
    allowed: Any
    shift: Any
    """The additive mask, the bool one and what is then subtracted, as Matrices or None."""
    layout: Any
    """Of the scores. Like each ThreadLayout here, it gives a thread each of its columns in each of its rows."""
    transform: Any


class Softmax(NamedTuple):
    """For each row, over the columns so far: about the greatest logit, and this thread's share of the sum."""

    peak: Any
    mass: Any


class Rows(NamedTuple):
    """An array with a row for each of a work tile's."""

    matrix: Any
    columns: Any
    """An AxisLayout."""


class Results(NamedTuple):
    """Rows. A split has no `lse`, and leaves its `peak` and `mass` for the merge."""

    y: Any
    lse: Any
    peak: Any
    mass: Any


class Saved(NamedTuple):
    """The Rows from which a query's statistics come."""

    grad: Any
    y: Any
    lse: Any
    grad_lse: Any
    width: Any
    span: Any
    """Of y's rows, and how much of them a quad loads at once."""


class Statistics(NamedTuple):
    """Each query's lse and delta, which the kernel for d_q leaves to the kernel for d_k and d_v."""

    matrix: Any
    """With these two rows for each head. Each sequence starts on a multiple of `tile_rows`."""
    tile_rows: Any
    shared: Any
    """The same for one step, in shared memory."""
    pairs: Any
    """The AxisLayout in which a thread reads its columns there."""


class Reader(NamedTuple):
    """How the threads take an operand of a product from shared memory."""

    matrix: Any
    layout: Any
    role: Any
    """For `load_operand`, or None without the tensor cores."""


class Staged(NamedTuple):
    """Rows of q, k, v or the gradient of y, which the threads copy to shared memory."""

    matrix: Any
    shared: Any
    layout: Any
    dotted: Any
    """The Reader for a product along the rows, which takes `steps` in each `span` of their `width`."""
    steps: Any
    span: Any
    width: Any
    summed: Any
    """The Reader for a weighted sum of the rows."""
    sums: Any
    add: Any
    """A Tag of that sum's shape, and the function that adds to it."""


class Piped(NamedTuple):
    """The same on Hopper, where TMA brings them."""

    tma: Any
    pipeline: Any
    dotted: Any
    summed: Any
    """Tags of a Wgmma."""
    sums: Any


class Roles(NamedTuple):
    """The warps of Hopper's blocks, which stay until all the work tiles are done."""

    warpgroups: Any
    """Of consumers."""
    producer_registers: Any
    consumer_registers: Any
    blocks: Any
    counter: Any
    """The address of the number of work tiles that blocks have taken after their first."""
    tickets: Any
    """The Pipeline through which the producer tells the consumers of each."""
    ticket: Any
    """A Matrix for one."""


class Merge(NamedTuple):
    """Each warp merges `span` columns of one row's splits."""

    count: Any
    chunks: Any
    heads: Any
    tokens: Any
    """Radixes."""
    span: Any
    threads: Any
    splits: Any
    layout: Any
    """Its rows are splits."""
    stored: Any
    """The AxisLayout of the same columns in y's vectors."""
    factor: Any
    unit: Any
    """From a peak to an exponent of 2, and to a logit."""


class Appended(NamedTuple):
    new: Any
    pool: Any
    """Matrices whose rows are heads."""
    vectors: Any
    """A Radix: of a head."""
    vec: Any
