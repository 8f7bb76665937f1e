"""The tuples that describe a weight to its decoder, and its way through shared memory."""

from typing import Any, NamedTuple

from nkern.core.dtypes import BFLOAT16, FLOAT16

PIECE = 32
"""The weights of a row that a quad decodes together for the tensor cores, eight to a thread."""
CHUNK_ROWS = 16
"""Hopper's consumers finish their sums this many rows of `x` at a time, as they have few registers to spare."""
BIASES = {8: 2.0**15, 4: 2.0**7}
"""By the bits of a code: the float32 in which one of the bytes counts in ones."""
PAIR_UNITS = {FLOAT16: 2.0**-9, BFLOAT16: 2.0**-6}
"""The most that one product can make of each dtype's least number."""


class CodeSpec(NamedTuple):
    """What the reading of codes needs to know when compiling. See `nkern.ir.formats.Format`."""

    bits: int
    high_bits: int
    zero: int
    levels: tuple[float, ...]


class Plane(NamedTuple):
    """A Matrix with a column for every `cover` of K."""

    matrix: Any
    cover: Any
    runs: Any
    """A Tag of the bytes to each of the vectors that a thread takes at one place."""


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
    """How the threads move a Plane's share of a stage to shared memory."""

    source: Any
    target: Any
    layout: Any


class Staging(NamedTuple):
    """A weight's way through a stage of shared memory, which covers `span` of K.

    The planes are copied as they are. The factors are multiplied out on the way, so that each is worked out only once.
    """

    source: Any
    staged: Any
    """Weights: in global memory, and in a stage as the multiplying threads read it."""
    copies: Any
    factor_layout: Any
    factor_targets: Any
    span: Any
    threads: Any
    """Those that fill a stage."""
    early_blocks: Any
    early_k: Any
    """The blocks that start together, and how far they fetch while earlier kernels finish."""


class WarpTiling(NamedTuple):
    """How warps share a stage, for `mma.sync`."""

    x: Any
    """Its Matrix in a stage."""
    rows: Any
    columns: Any
    ks: Any
    """Layouts: of `x`'s rows, of the weight's, and of the first piece's k."""
    pieces: Any
    """How far on each piece is."""
    accumulate: Any
    sums: Any
    ones: Any
    """Tags of the shapes of the sums, and of the least left operand."""
    unit: Any
    """A Real, which is what the sums count in."""
    stages: Any
    stage_bytes: Any


class WarpgroupTiling(NamedTuple):
    """How Hopper's consumers share a stage."""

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
    one: Any
    """A Real. Sums that went straight to lone 16-bit stores would be rounded before the wait: the assembler errs."""
    consumer_warps: Any
    blocks: Any
    lends_registers: Any
    """Whether the consumers need some of the producer's."""
