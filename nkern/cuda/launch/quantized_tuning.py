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

_FEW_ROWS = 16
_SM90_COLUMNS = 2 * BOX
_SM90_SHAPES = {32: (128, 2), 64: (128, 2), 128: (128, 1), 192: (64, 1), 256: (64, 1)}
"""By a tile's rows: a stage's span, and blocks on a multiprocessor."""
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
    if (
        rows <= _FEW_ROWS
        or loader.capability != HOPPER
        or lines_of(matmul.x) != 3
        or not matmul.weight.format.block_size
    ):
        return _on_warps(matmul, loader)
    grain = 32 if rows <= 2 * BOX else BOX  # So that few row counts are new to the search.
    sizes = ceil_div(rows, grain) * grain, columns, size_k
    return symbolic.concrete(symbolic.apply(_fastest_sm90, sizes, loader.multiprocessors))


def _on_warps(matmul: MatmulTask, loader: Loader) -> Choice:
    (rows, columns, size_k), weight = matmul.sizes, matmul.weight
    tile_rows = 1 if rows == 1 else 8 if rows <= 8 else 16 if rows <= 16 else 32 if rows <= 32 else 64
    if tile_rows <= _FEW_ROWS:
        tile_columns, span, blocks = 32, 1024 if tile_rows == 1 and loader.capability == HOPPER else 512, 2
    else:
        tile_columns, span, blocks = 128, 128, 1
    work_tiles = ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)
    split_k = max(min(loader.multiprocessors // work_tiles, size_k // (4 * span)), 1)
    return Choice(
        "quantized", True, tile_rows, tile_columns, span, 8 * WARP, split_k=split_k, min_blocks_per_sm=blocks, stages=4,
        warp_columns=32, scales_sums=tile_rows <= _FEW_ROWS and _is_affine(weight),
    )  # fmt: skip


def _is_affine(weight: Weight) -> bool:
    """Whether each piece is its codes times one scale, plus one offset."""
    return weight.format.block_size == PIECE and not weight.format.levels


@functools.lru_cache(4096)
def _fastest_sm90(sizes: Shape, multiprocessors: int) -> Choice:
    options = [
        Choice("quantized_sm90", True, rows, _SM90_COLUMNS, span, 3 * WARPGROUP, 1, 1, split_k, blocks, stages=8)
        for rows, (span, blocks) in _SM90_SHAPES.items()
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
