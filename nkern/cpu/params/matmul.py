"""The tuples that the CPU's matmul templates take."""

from typing import Any, NamedTuple


class Stored(NamedTuple):
    """A weight matrix, as Lines whose `pitch` leads from row to row."""

    parts: Any
    """What `decoder` takes. The first is the bulk of the matrix."""
    bits: Any
    """From one weight of the bulk to the next."""
    phases: Any
    """0, 1, 2 and so on, for the Vectors that `decoder` gives at once: see `nkern.cpu.primitives.codes`."""
    decoder: Any
    coding: Any = None
    scale_zero: Any = None


class Coding(NamedTuple):
    """What must be known of a format with blocks when compiling."""

    bits: int
    high_bits: int
    zero: int
    levels: tuple[float, ...]
    lanes: int
    phases: int


class Run(NamedTuple):
    """The weights whose codes fill a register. All those of a lane have one scale and one offset."""

    codes: Any
    scale: Any
    offset: Any
    coding: Any


class Factors(NamedTuple):
    """What turns the sums over an int8 matrix's bare codes into those over its weights."""

    ry: Any
    my: Any
    totals: Any
    offsets: Any


class Epilogue(NamedTuple):
    factors: Any
    bias: Any
    activation: Any
    residual: Any
    y: Any


class Blocking(NamedTuple):
    """How a matmul's results are cut up: into bands of `height` rows, and those into strips of `grain` columns."""

    heads: Any
    rows: Any
    columns: Any
    size_k: Any
    height: Any
    grain: Any
    widest: Any
    """The most strips in a block."""
    strips: Any
    """In the whole matmul."""
    share: Any
    """How many strips make a chunk."""
    lanes: Any


class Block(NamedTuple):
    """The results that a matmul kernel is to sum, and which chunk's scratch it may use."""

    top: Any
    bottom: Any
    left: Any
    right: Any
    size_k: Any
    chunk: Any


class RegisterTile(NamedTuple):
    """The sums that a matmul kernel keeps in registers."""

    rows: Any
    """0, 1, 2 and so on, as are the `columns`: a loop over a tuple is unrolled."""
    columns: Any
    lanes: Any
    zeros: Any
    """A Vector for each sum."""
    step: Any
    """How many terms they gain before they go to memory."""


class Sweep(NamedTuple):
    """How the GEMV goes along the rows of a weight."""

    overlaps: Any
    """Whether a short last step starts early instead, so that no load is ragged. Its inputs start with zeros."""
    packed: Any
    """Whether each row follows the last without a gap."""
    ahead: Any
    """How many rows ahead to fetch."""
    add: Any
    """The function that adds a step's products to the sums."""
    cells: Any
    """The sums again, to be written one at a time."""
    prepare: Any
    """The function that gives the weight as a tile is to read it."""
    widenings: Any
    """For `prepare`: that of the scales, and that of the offsets."""


class Widening(NamedTuple):
    """A plane of bytes and its super-blocks' factors, each as one long row, and float32 scratch for a tile's part."""

    plane: Any
    supers: Any
    zero: Any
    written: Any
    read: Any
    """The scratch again, as the decoder takes it."""


class Packing(NamedTuple):
    """The scratch in which `gemm` lays out its operands, and how."""

    fill: Any
    """The function that fills `inputs`."""
    inputs: Any
    numbers: Any
    """The `inputs` again, to be read one at a time."""
    pack: Any
    """The function that fills `pieces`."""
    pieces: Any
    panels: Any
    """The `pieces` again, to be read a tile's width at a time."""
    square: Any
    """0, 1, 2 and so on, for the lanes of a register: such a square is transposed at once."""
    span: Any
    """How many columns' weights are packed at once."""
    add: Any
    """The function that adds terms to a tile's sums."""
    depth: Any
    """How many terms a lane of scratch holds: 1, or 2 of bfloat16."""
    pairs: Any
    """None unless that is 2. Numba leaves out the code that a None rules out."""


class Fetching(NamedTuple):
    """How `gemm` asks for the weights that it will pack next. Of many requests at once, the processor drops most."""

    axis: Any
    """Which of N and K goes from one stored row to the next."""
    rows: Any
    run: Any
    """How many weights of each stored row."""
    burst: Any
    """How many are asked for at once."""
    interval: Any
    """How many terms a tile gains between bursts."""
