"""Which template multiplies 16-bit rows by a quantised weight, and in what pieces."""

import functools

from nkern.core import symbolic
from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.cuda.launch.matmul_tuning import Choice, lines_of
from nkern.cuda.launch.tuning import is_vectorizable
from nkern.cuda.params.hardware import AMPERE, HOPPER, PAIRS, VECTOR_BYTES, WARP
from nkern.cuda.params.mma import BOX, WARPGROUP
from nkern.cuda.params.quantized import PIECE
from nkern.cuda.runtime.kernel import Loader
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask

_MOST_COLUMNS = {1: 112, 8: 112, 16: 80, 32: 64}
_STAGE_BYTES = 48 << 10
_SM90_COLUMNS = 2 * BOX
_SM90_SHAPES = {32: 128, 64: 128, 128: 64, 192: 64, 256: 64}
"""By a tile's rows: the bytes of each row's codes in a stage."""
_SM90_SPLITS = (1, 2, 3, 4, 6, 8, 16)


def suits(matmul: MatmulTask, loader: Loader) -> bool:
    """Whether the weight comes in whole, aligned pieces that lie in one or two blocks each."""
    weight, size = matmul.weight, matmul.weight.block_size
    if weight.values or loader.capability < AMPERE or matmul.x.dtype not in PAIRS or weight.shape[1] % PIECE:
        return False
    has_regular_blocks = not weight.format.has_blocks or (size >= PIECE // 2 and size == ceil_power(size))
    return has_regular_blocks and is_vectorizable(weight.codes, VECTOR_BYTES)


def choose(matmul: MatmulTask, loader: Loader) -> Choice:
    rows, columns, size_k = matmul.sizes
    tile_rows = 1 if rows == 1 else 8 if rows <= 8 else 16 if rows <= 16 else 32 if rows <= 32 else 64
    has_tma = loader.capability == HOPPER and lines_of(matmul.x) == 3 and columns < 2**30
    scaling = _scaling(matmul.weight, tile_rows, has_tma)
    if not has_tma:
        return _ring(matmul, loader, tile_rows, scaling)
    if scaling != "weights":
        return _sm90_warps(matmul, loader, tile_rows, scaling)
    grain = 32 if rows <= 2 * BOX else BOX  # So that few row counts are new to the search.
    sizes = ceil_div(rows, grain) * grain, columns, size_k
    found = symbolic.concrete(symbolic.apply(_fastest_sm90, sizes, loader.multiprocessors))
    span = found.span * matmul.weight.format.codes_per_byte
    has_room = found.rows < 256 or len(matmul.weight.parts) == 2  # For three stages.
    return found._replace(span=span if has_room else BOX)


def _scaling(weight: Weight, rows: int, has_room: bool) -> str:
    """Levels need room for their table."""
    if not weight.format.has_blocks:
        return "x" if rows <= 16 else "weights"
    is_possible = not weight.format.levels or (has_room and rows <= 16)
    return "sums" if is_possible and rows <= min(weight.block_size, PIECE) else "weights"


def _ring(matmul: MatmulTask, loader: Loader, rows: int, scaling: str) -> Choice:
    columns, span, warps, blocks = (32, 512, 4, 2) if rows <= 16 else (128, 128, 8, 1)
    split_k = _split_k(matmul, loader, rows, columns, span)
    return Choice("quantized", True, rows, columns, span, warps * WARP, 1, 1, split_k, blocks, 4, 32, scaling)


def _sm90_warps(matmul: MatmulTask, loader: Loader, rows: int, scaling: str) -> Choice:
    """Each warp takes all the columns. They share the work on `x`, but the multiprocessors should get equal numbers."""
    weight, spare = matmul.weight, 32 if scaling == "x" else 4 if rows <= 8 else 12

    def cost(columns: int) -> int:
        return ceil_div(weight.shape[0], columns * loader.multiprocessors) * (columns + spare)

    columns = symbolic.concrete(min(range(16, _MOST_COLUMNS[rows] + 1, 16), key=cost))
    stage_bytes = columns * (weight.bits + weight.format.high_bits + 2) / 8 + 2 * rows
    span = next((span for span in (1024, 512) if span * stage_bytes <= _STAGE_BYTES), 256)
    split_k = _split_k(matmul, loader, rows, columns, span)
    return Choice("quantized_sm90", True, rows, columns, span, 8 * WARP, 1, 1, split_k, 1, 8, columns, scaling)


def _split_k(matmul: MatmulTask, loader: Loader, rows: int, columns: int, span: int) -> int:
    work_tiles = ceil_div(matmul.sizes[0], rows) * ceil_div(matmul.sizes[1], columns)
    return max(min(loader.multiprocessors // work_tiles, matmul.sizes[2] // (4 * span)), 1)


@functools.lru_cache(4096)
def _fastest_sm90(sizes: Shape, multiprocessors: int) -> Choice:
    options = [
        Choice("quantized_wgmma", True, rows, _SM90_COLUMNS, span, 2 * WARPGROUP, split_k=split_k, stages=8)
        for rows, span in _SM90_SHAPES.items()
        for split_k in _SM90_SPLITS
        if split_k == 1 or split_k * 4 * span <= sizes[2]
    ]
    return min(options, key=lambda option: _sm90_cycles(sizes, option, multiprocessors))


def _sm90_cycles(sizes: Shape, choice: Choice, multiprocessors: int) -> float:
    """A rough model. A box of K waits for the tensor cores and, in part, for its decoding."""
    rows, columns, size_k = sizes
    step = max(300 + 2.5 * choice.rows, 60 + 4 * choice.rows)
    work_tiles = ceil_div(rows, choice.rows) * ceil_div(columns, choice.columns) * choice.split_k
    work = ceil_div(size_k, choice.span * choice.split_k) * choice.span / BOX * step + 400 + 16 * choice.rows
    joining = 3000 + rows * columns * choice.split_k / (4 * multiprocessors) if choice.split_k > 1 else 0
    return ceil_div(work_tiles, multiprocessors) * work + joining
