"""Which template takes a matmul, and in what pieces. Only the class of the row count chooses a kernel."""

import functools
import itertools
import math
from typing import NamedTuple

from nkern.core import symbolic
from nkern.core.dtypes import FLOAT64
from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.cuda.launch.alignment import is_vectorizable, lines_of, widest_vec
from nkern.cuda.params.hardware import AMPERE, HOPPER, PAIRS, VECTOR_BYTES, WARP
from nkern.cuda.params.matmul import CHUNK_COLUMNS
from nkern.cuda.params.mma import BOX, WARPGROUP
from nkern.cuda.runtime.kernel import Loader
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand

EARLY_BYTES = 4 << 20  # Of weights that are fetched before a kernel starts. More delays its first loads.
LEAST_TURNS = 4  # Of a split along K.

_GEMV_ROWS = {"reals": 16, "pairs": 32, "beside_sm90": 8}
_LONG_K = 512  # From here one row keeps a whole warp busy, and has no use for the tensor cores.
_LEAST_GEMV_K = 128
_GEMV_WARPS = 16  # On each multiprocessor, at 128 registers a thread.

_GEMV_SHAPES = {
    (True, False): (8, 2, 4),
    (False, False): (8, 8, 1),
    (True, True): (8, 16, 4),
    (False, True): (8, 32, 1),
}
"""By whether the weight is dense, and on the tensor cores: the widest `vec`, columns, and pieces in flight."""

_GEMM_THREADS = 256
_GEMM_REALS = (4, 16, 1)  # The `vec` of a step, the K of a turn, and blocks on a multiprocessor.

_SM90_COLUMNS = {64: (32, 48, 64, 96, 112, 128), 128: (32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)}
"""By a tile's rows. With so many widths, one of them nearly fills its last wave."""
_NARROWEST_BOX = 16
_SM90_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)


class Choice(NamedTuple):
    """A work tile is a tile of `rows` by `columns`, and one of `split_k` of K, which it covers `span` at a time."""

    template: str
    use_mma: bool
    """Whether on the tensor cores."""
    rows: int
    columns: int
    span: int
    threads: int
    vec: int = 1
    pieces: int = 1
    split_k: int = 1
    min_blocks_per_sm: int = 1
    stages: int = 2
    """The most that are wanted, if there is room."""
    warp_columns: int = 16
    scaling: str = "weights"
    """What a quantised weight's scales are applied to: "weights", "sums" or "x"."""


def choose(matmul: MatmulTask, loader: Loader) -> Choice:
    (rows, _, size_k), x, weight = matmul.sizes, matmul.x, matmul.weight
    values = weight.values
    use_mma = loader.capability >= AMPERE and x.dtype in PAIRS and (values is None or values.dtype == x.dtype)
    if values is None:
        is_few = rows <= _GEMV_ROWS["pairs" if use_mma else "reals"]
        return (_gemv if is_few else _gemm)(matmul, loader, use_mma)
    has_tma = use_mma and loader.capability == HOPPER and lines_of(x) is not None and lines_of(values) is not None
    suits_gemv = values.access == "contiguous" and x.access == "contiguous" and (use_mma or size_k >= _LEAST_GEMV_K)
    if suits_gemv and rows <= _GEMV_ROWS["beside_sm90" if has_tma else "pairs" if use_mma else "reals"]:
        return _gemv(matmul, loader, use_mma and (rows > 1 or size_k < _LONG_K))
    return _gemm_sm90(matmul, loader) if has_tma else _gemm(matmul, loader, use_mma)


def decoded_vec(vec: int, weight: Weight, beside: Operand | None = None) -> int:
    """`widest_vec` for a weight of any format."""
    size_k, packed = weight.shape[1], weight.format.codes_per_byte
    vec = packed * widest_vec(vec // packed, size_k // packed, weight.codes)
    if weight.format.has_blocks:
        vec, high = symbolic.gcd(vec, weight.block_size), weight.planes.high
        vec = min(vec, 4) if high and not is_vectorizable(high, weight.format.high_bits) else vec
    return widest_vec(vec, size_k, beside, *weight.per("column"))


def suits_outlet(matmul: MatmulTask) -> bool:
    """Whether TMA should write the results of Hopper's GEMM."""
    columns, operands = matmul.sizes[1], [x for x in (matmul.y, matmul.residual) if x]
    has_lines = all(x.dtype.itemsize <= 4 and lines_of(x, x.dtype.itemsize) == 3 for x in operands)
    return columns % 8 == 0 and has_lines and widest_vec(2, columns, matmul.bias, *operands) == 2


def _gemv(matmul: MatmulTask, loader: Loader, use_mma: bool) -> Choice:
    (rows, columns, size_k), weight = matmul.sizes, matmul.weight
    use_mma = use_mma and decoded_vec(4, weight, matmul.x) == 4
    widest, tile_columns, pieces = _GEMV_SHAPES[weight.values is not None, use_mma]
    if use_mma:
        tile_rows = min(max(ceil_power(rows), 8), 32)
    else:
        tile_rows = 1 if rows == 1 else 4 if rows <= 4 else 8
        widest = VECTOR_BYTES // weight.codes.dtype.itemsize if weight.values else widest
        widest = widest if tile_rows == 1 else min(widest, VECTOR_BYTES // matmul.arithmetic.itemsize)
    vec = decoded_vec(widest, weight, matmul.x)
    if tile_rows not in (1, 8 * use_mma):  # More rows want more columns to share them, and have fewer registers.
        tile_columns, pieces = max(tile_columns, 4), ceil_div(pieces, 2 if use_mma else 4)
    warp_span, tiles = (4 if use_mma else WARP) * vec * pieces, ceil_div(columns, tile_columns)
    warps = min(_warps(weight, tiles, loader.multiprocessors), ceil_power(ceil_div(size_k, warp_span)))
    span = warp_span * warps
    split_k = split_k_for(tiles * ceil_div(rows, tile_rows) * matmul.count, loader.multiprocessors // 2, size_k, span)
    return Choice(
        "gemv", use_mma, tile_rows, tile_columns, span, warps * WARP, vec, pieces, split_k, _GEMV_WARPS // warps
    )


def _warps(weight: Weight, tiles: int, multiprocessors: int) -> int:
    """As many to a block as let all the blocks run at once. Decoding wants every one that there is room for."""
    if not weight.values:
        return max(_GEMV_WARPS // ceil_div(tiles, multiprocessors), 4)
    return min(max(ceil_power(_GEMV_WARPS * multiprocessors // tiles + 1) // 2, 4), _GEMV_WARPS)


def _gemm(matmul: MatmulTask, loader: Loader, use_mma: bool) -> Choice:
    rows, columns, size_k = matmul.sizes
    largest = 64 if matmul.arithmetic == FLOAT64 else 128
    tile_rows, tile_columns = min(max(ceil_power(rows), 32), largest), largest if columns > 64 else 64
    vec, span, min_blocks_per_sm = (8, 32, 1) if use_mma else (2, 16, 1) if largest == 64 else _GEMM_REALS
    work_tiles = ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns) * matmul.count
    split_k = split_k_for(work_tiles, 2 * loader.multiprocessors, size_k, span)
    return Choice("gemm", use_mma, tile_rows, tile_columns, span, _GEMM_THREADS, vec, 1, split_k, min_blocks_per_sm)


def split_k_for(work_tiles: int, wanted: int, size_k: int, span: int) -> int:
    return max(min(wanted // work_tiles, size_k // (span * LEAST_TURNS)), 1)


def _gemm_sm90(matmul: MatmulTask, loader: Loader) -> Choice:
    rows, columns, size_k = matmul.sizes
    grain = 8 if rows <= BOX else BOX  # So that few row counts are new to the search.
    sizes, whole_boxes = (ceil_div(rows, grain) * grain, columns, size_k), lines_of(matmul.weight.codes) == 2
    given = sizes, matmul.count, whole_boxes, bool(suits_outlet(matmul)), loader.multiprocessors
    return symbolic.concrete(symbolic.apply(_fastest_sm90, *given))


def sm90_choice(rows: int, columns: int, split_k: int = 1) -> Choice:
    return Choice("gemm_sm90", True, rows, columns, BOX, rows // BOX * WARPGROUP + WARP, split_k=split_k)


@functools.lru_cache(4096)
def _fastest_sm90(sizes: Shape, count: int, whole_boxes: bool, has_outlet: bool, multiprocessors: int) -> Choice:
    options = [
        sm90_choice(rows, columns, split_k)
        for rows, widths in _SM90_COLUMNS.items()
        for columns, split_k in itertools.product(widths, _SM90_SPLITS)
        if rows < sizes[0] + BOX and (split_k == 1 or split_k * LEAST_TURNS * BOX <= sizes[2])
        if columns % (BOX if whole_boxes else _NARROWEST_BOX if has_outlet and split_k == 1 else CHUNK_COLUMNS) == 0
    ]
    return min(options, key=lambda option: _sm90_cycles(sizes, count, option, has_outlet, multiprocessors))


def _sm90_cycles(sizes: Shape, count: int, choice: Choice, has_outlet: bool, multiprocessors: int) -> float:
    """Fitted to an H100. A step waits for the tensor cores or for L2, and the whole may wait for the weight.

    A line takes longer to come from L2 the more multiprocessors are asking.
    """
    rows, columns, size_k = sizes
    own_rows = min(rows, choice.rows)
    work_tiles = ceil_div(rows, choice.rows) * ceil_div(columns, choice.columns) * choice.split_k * count
    line = 1 + 0.7 * min(work_tiles / multiprocessors, 1)
    step = 60 + max(choice.rows * choice.columns / 32, line * (own_rows + choice.columns))
    storing = own_rows * choice.columns / (16 if has_outlet and choice.split_k == 1 else 8)
    work = ceil_div(size_k, BOX * choice.split_k) * step + 400 + storing
    busy, reading = ceil_div(work_tiles, multiprocessors) * work, count * columns * size_k / (5 * multiprocessors)
    joining = 2000 + count * rows * columns * choice.split_k / (1.5 * multiprocessors) if choice.split_k > 1 else 0
    return math.hypot(busy, reading) + joining
