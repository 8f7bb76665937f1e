"""The tuples that describe a weight to its decoder, and its way through shared memory."""

from typing import Any, NamedTuple

from nkern.core.dtypes import BFLOAT16, FLOAT16

PIECE = 32
"""The weights of a row that a quad decodes together for the tensor cores, eight to a thread."""
CHUNK_ROWS = 16
"""Hopper's consumers finish their sums this many rows of `x` at a time, as they have few registers to spare."""
BIASES = {8: 2.0**15, 4: 2.0**7}
"""By the bits of a code: the float32 in which one of the bytes counts in ones."""
PAIR_BIASES = {FLOAT16: 2**10, BFLOAT16: 2**7}
"""As 16-bit pairs, codes of less than a byte have these added."""
BYTE_UNITS = {FLOAT16: 2.0**-9, BFLOAT16: 2.0**-6}
"""Those of a byte have 128 taken off, and count in these: the most that a product makes of the dtype's least number."""
LEVEL_TABLE_BYTES = 256 * 256


class CodeSpec(NamedTuple):
    """What the reading of codes needs to know when compiling. See `nkern.ir.formats.Format`."""

    bits: int
    high_bits: int
    zero: int
    levels: tuple[float, ...]


class Boxing(NamedTuple):
    """Shared memory as TMA lays it out: a row is cut into lines of a Matrix's pitch, and each goes in the next box."""

    box_bytes: Any
    swizzle: Any
    """The bits of a place in a line that its row may flip, so that neighbouring rows lie in different banks."""


class Plane(NamedTuple):
    """A Matrix with a column for every `cover` of K."""

    matrix: Any
    cover: Any
    runs: Any
    """A Tag of the bytes to each of the vectors that a thread takes at one place."""
    boxing: Any = None


class Coding(NamedTuple):
    """What a decoder knows of a quantised weight, beside its planes."""

    spec: Any
    """A Tag of a CodeSpec."""
    bias: Any
    """One of BIASES, as a value that the compiler cannot see."""
    origin: Any
    """What `load_values` gives for a code that stands for 0."""
    scale_zero: Any
    exact: Any
    """Whether to spend an instruction on float32's last bits."""


class Weights(NamedTuple):
    """A weight, which is read as `decoder(weights, row_factors, n, k)`."""

    planes: Any
    """The codes, or a dense weight's values; and then what else differs from one k to the next."""
    factors: Any
    """The Planes of the scales, the super-blocks' scales, the offsets and theirs. Any may be None."""
    by_row: Any
    """Vectors that a template loads once, as `row_factors`."""
    decoder: Any
    coding: Any


class Copy(NamedTuple):
    """How threads move a Plane's share of a stage to shared memory."""

    source: Any
    target: Any
    layout: Any
    follows: Any
    """Its first row is a work tile's row and its column, times these."""


class TmaCopy(NamedTuple):
    """How TMA does so."""

    map: Any
    """A Tag of its number among the kernel's tensor maps."""
    target: Any
    box_k: Any
    """How much of K a box covers."""
    follows: Any


class Staging(NamedTuple):
    """The way of a weight and of `x` through a stage of shared memory, which covers `span` of K.

    The planes are copied as they are. The factors are multiplied out on the way, so that each is worked out only once.
    """

    source: Any
    staged: Any
    """Weights: in global memory, and in a stage as the multiplying threads read it."""
    copies: Any
    tma_copies: Any
    """That of `x` comes first."""
    factor_layout: Any
    factor_targets: Any
    span: Any


class WarpTiling(NamedTuple):
    """How warps share a stage, for `mma.sync`."""

    threads: Any
    x: Any
    """Its Plane in a stage."""
    rows: Any
    columns: Any
    ks: Any
    """Layouts: of `x`'s rows, of the weight's, and of the first piece's k."""
    pieces: Any
    """How far on each piece is."""
    blocks: Any
    """How far into a piece each of its blocks starts."""
    accumulate: Any
    settle: Any
    """What adds a piece's products to the sums, and what makes the true sums of those in the end."""
    kind: Any
    """A Tag of what has the `dtype` in which codes are multiplied."""
    origin: Any
    centre: Any
    gain: Any
    """What `load_codes` gives for the code of 0, and Reals that undo that and its unit."""
    sums: Any
    sums_by_16: Any
    row_sums: Any
    """Tags of shapes: of the sums, of those by an instruction's rows, and of one for each row of `x`."""
    shares: Any


class WarpgroupTiling(NamedTuple):
    """How warpgroups share a stage, for `wgmma`. It starts with the boxes of `x`."""

    threads: Any
    columns: Any
    ks: Any
    """Layouts: of the weight's rows, and of the first piece's k."""
    steps: Any
    pieces: Any
    """The k of each `wgmma` of a stage, and how much further on each of its pieces is."""
    box_bytes: Any
    kind: Any
    sums: Any
    """Tags of a Wgmma, and of the sums' shape."""
    layout: Any
    """Of a chunk of the sums, in `y`."""


class Roles(NamedTuple):
    """Of the warps of Hopper's blocks, which stay until all the work tiles are done."""

    blocks: Any
    consumer: Any
    """What the first warps do with a work tile."""
    early_k: Any
    """How far into its weights a block fetches while earlier kernels finish."""
    has_table: Any
    """Whether the consumers look levels up in shared memory."""
    lends_registers: Any
    """Whether the consumers need some of theirs."""
