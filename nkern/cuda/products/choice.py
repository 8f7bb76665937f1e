"""Which template takes a product, and in what pieces. Only the class of the row count chooses a kernel."""

import math
from dataclasses import dataclass

from nkern.cuda.kernels import Loader
from nkern.cuda.products.records import BOX, GROUP
from nkern.cuda.records import AMPERE, HOPPER, PAIRS, RUN_BYTES, WARP
from nkern.cuda.tiling import takes_runs
from nkern.dtypes import FLOAT64
from nkern.products import Product, Weight
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import Operand

DECODED_ROWS = 64
"""With more rows than this, a quantised weight is decoded once, a band at a time."""

_STREAMED_ROWS = {"reals": 16, "pairs": 32, "beside_piped": 8}
_LONG_DEPTH = 512  # From here one row keeps a whole warp busy, and has no use for the tensor cores.
_LEAST_STREAMED_DEPTH = 128
_STREAMED_WARPS = 16  # On each multiprocessor, at 128 registers a thread.

_STREAMS = {
    ("dense", False): (8, 2, 4),
    ("int8", False): (8, 8, 1),
    ("nf4", False): (8, 8, 1),
    ("dense", True): (8, 16, 4),
    ("int8", True): (16, 32, 1),
    ("nf4", True): (32, 32, 1),
}
"""By format, and whether on the tensor cores: the widest run, the columns of a tile, and pieces in flight."""

_TILED_THREADS = 256
_TILED_REALS = (4, 16, 1)  # The lanes of a step, the depth of a turn, and blocks on a multiprocessor.
_LEAST_TURNS = 4  # Of a slice.

_PIPED_COLUMNS = (256, 192, 160, 128, 96, 64, 32)
_PIPED_SLICES = (1, 2, 3, 4, 6, 8, 16, 32)
_LARGEST_COORDINATE = 2**31 - 512


@dataclass(frozen=True)
class Choice:
    """A job is a tile of `rows` by `columns`, and one of `slices` of the depth, which it covers `span` at a time."""

    template: str
    paired: bool
    """Whether on the tensor cores."""
    rows: int
    columns: int
    span: int
    threads: int
    lanes: int = 1
    pieces: int = 1
    slices: int = 1
    least_blocks: int = 1


def choose(product: Product, loader: Loader) -> Choice:
    (rows, _, depth), x, weight = product.sizes, product.x, product.weight
    values = weight.parts.get("values")
    paired = loader.capability >= AMPERE and x.dtype in PAIRS and (values is None or values.dtype == x.dtype)
    if values is None:
        return _streamed(product, loader, paired)
    pipes = paired and loader.capability == HOPPER and lines_of(x) is not None and lines_of(values) is not None
    streams = values.access == "contiguous" and x.access == "contiguous" and (paired or depth >= _LEAST_STREAMED_DEPTH)
    if streams and rows <= _STREAMED_ROWS["beside_piped" if pipes else "pairs" if paired else "reals"]:
        return _streamed(product, loader, paired and (rows > 1 or depth < _LONG_DEPTH))
    return _piped(product, loader) if pipes else _tiled(product, loader, paired)


def widest_run(lanes: int, length: int, *operands: Operand | None) -> int:
    """The most neighbours, up to `lanes`, that each operand gives in aligned loads, and that divide its rows."""
    lanes = math.gcd(lanes, length)
    while lanes > 1 and not all(x.access == "contiguous" and takes_runs(x, lanes) for x in operands if x):
        lanes //= 2
    return lanes


def decoded_run(lanes: int, weight: Weight, beside: Operand) -> int:
    """The same for a weight of any format."""
    parts, depth = weight.parts, weight.shape[1]
    if weight.format == "nf4":
        lanes = 2 * widest_run(lanes // 2, depth // 2, parts["codes"])
        return widest_run(math.gcd(lanes, weight.block_size), depth, beside)
    return widest_run(lanes, depth, beside, *(part for name, part in parts.items() if name not in ("my", "ry")))


def lines_of(operand: Operand) -> int | None:
    """The axis that the copy engine can read `operand` along, if there is one."""
    for axis in (3, 2):
        others = [stride for other, stride in enumerate(operand.strides) if other != axis and operand.shape[other] > 1]
        aligned = math.gcd(operand.skew + operand.offset, *others) % RUN_BYTES == 0 and min(others, default=0) >= 0
        distinct = operand.strides[5 - axis] > 0 or operand.shape[5 - axis] == 1
        if operand.strides[axis] == 2 and aligned and distinct and max(operand.shape) < _LARGEST_COORDINATE:
            return axis
    return None


def _streamed(product: Product, loader: Loader, paired: bool) -> Choice:
    (rows, columns, depth), weight = product.sizes, product.weight
    paired = paired and decoded_run(4, weight, product.x) == 4
    widest, tile_columns, pieces = _STREAMS[weight.format, paired]
    if paired:
        tile_rows = min(max(ceil_power(rows), 8), 32)
        widest = widest if tile_rows == 8 else min(widest, 16)
    else:
        tile_rows = 1 if rows == 1 else 4 if rows <= 4 else 8
        widest = RUN_BYTES // weight.parts["values"].dtype.itemsize if weight.format == "dense" else widest
        widest = widest if tile_rows == 1 else min(widest, RUN_BYTES // product.arithmetic.itemsize)
    lanes = decoded_run(widest, weight, product.x)
    if tile_rows not in (1, 8 * paired):  # More rows want more columns to share them, and have fewer registers.
        tile_columns, pieces = max(tile_columns, 4), ceil_div(pieces, 2 if paired else 4)
    warp_span, tiles = (4 if paired else WARP) * lanes * pieces, ceil_div(columns, tile_columns)
    warps = min(_warps(weight, tiles, loader.multiprocessors), ceil_power(ceil_div(depth, warp_span)))
    span = warp_span * warps
    slices = _slices(tiles * ceil_div(rows, tile_rows) * product.count, loader.multiprocessors // 2, depth, span)
    return Choice(
        "streamed", paired, tile_rows, tile_columns, span, warps * WARP, lanes, pieces, slices, _STREAMED_WARPS // warps
    )


def _warps(weight: Weight, tiles: int, multiprocessors: int) -> int:
    """As many to a block as let all the blocks run at once. Decoding wants every one that there is room for."""
    if weight.format != "dense":
        return max(_STREAMED_WARPS // ceil_div(tiles, multiprocessors), 4)
    return min(max(ceil_power(_STREAMED_WARPS * multiprocessors // tiles + 1) // 2, 4), _STREAMED_WARPS)


def _tiled(product: Product, loader: Loader, paired: bool) -> Choice:
    rows, columns, depth = product.sizes
    largest = 64 if product.arithmetic == FLOAT64 else 128
    tile_rows, tile_columns = min(max(ceil_power(rows), 32), largest), largest if columns > 64 else 64
    lanes, span, least_blocks = (8, 32, 1) if paired else (2, 16, 1) if largest == 64 else _TILED_REALS
    jobs = ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns) * product.count
    slices = _slices(jobs, 2 * loader.multiprocessors, depth, span)
    return Choice("tiled", paired, tile_rows, tile_columns, span, _TILED_THREADS, lanes, 1, slices, least_blocks)


def _slices(jobs: int, wanted: int, depth: int, span: int) -> int:
    return max(min(wanted // jobs, depth // (span * _LEAST_TURNS)), 1)


def _piped(product: Product, loader: Loader) -> Choice:
    groups = 1 if product.sizes[0] <= BOX else 2
    whole_boxes = lines_of(product.weight.parts["values"]) == 2
    options = [
        Choice("piped", True, groups * BOX, columns, BOX, groups * GROUP + WARP, slices=slices)
        for columns in _PIPED_COLUMNS
        if columns % BOX == 0 or not whole_boxes
        if columns >= BOX or groups == 1
        for slices in _PIPED_SLICES
        if slices == 1 or slices * _LEAST_TURNS * BOX <= product.sizes[2]
    ]
    return min(options, key=lambda option: _piped_cycles(product, option, loader.multiprocessors))


def _piped_cycles(product: Product, choice: Choice, multiprocessors: int) -> float:
    """A rough model. A step waits for the tensor cores, shared memory or L2, and the whole may wait for the weight."""
    (rows, columns, depth), groups = product.sizes, choice.rows // BOX
    own_rows = min(rows, choice.rows)
    step = 20 + max(
        200, 2 * groups * choice.columns, groups * (BOX + choice.columns), 2.3 * (own_rows + choice.columns)
    )
    jobs = ceil_div(rows, choice.rows) * ceil_div(columns, choice.columns) * choice.slices * product.count
    job = ceil_div(depth, BOX * choice.slices) * step + 400 + own_rows * choice.columns / 8
    busy, reading = ceil_div(jobs, multiprocessors) * job, product.count * columns * depth / (9 * multiprocessors)
    joining = 3000 + product.y.size * choice.slices / (4 * multiprocessors) if choice.slices > 1 else 0
    return math.hypot(busy, reading) + joining
