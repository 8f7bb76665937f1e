"""Which template multiplies 16-bit rows by a quantised weight, and in what pieces."""

import functools
import itertools

from nkern.core import symbolic
from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.cuda.launch.alignment import is_vectorizable, lines_of
from nkern.cuda.launch.matmul_tuning import LEAST_TURNS, Choice, split_k_for
from nkern.cuda.params.hardware import AMPERE, HOPPER, PAIRS, VECTOR_BYTES, WARP
from nkern.cuda.params.mma import BOX, WARPGROUP
from nkern.cuda.params.quantized import PIECE
from nkern.cuda.runtime.kernel import Loader
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask

_WARP_COLUMNS = {1: 112, 8: 112, 16: 80, 32: 48}
"""By a tile's rows: the most that a warp takes, as its registers allow. With 32 rows, `wgmma` is faster on more."""
_STAGE_BYTES = {1024: 44 << 10, 512: 52 << 10}
"""By its span: the most that a stage should take. A shorter one costs more instructions, but starts sooner."""
_WGMMA_ROWS = 32, 64, 128, 192, 256
_WGMMA_SPLITS = 1, 2, 3, 4, 6, 8, 16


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
    if scaling != "weights" and (tile_rows < 32 or columns <= _WARP_COLUMNS[32] * loader.multiprocessors):
        return _sm90_warps(matmul, loader, tile_rows, scaling)
    grain = 32 if rows <= 2 * BOX else BOX  # So that few row counts are new to the search.
    sizes = ceil_div(rows, grain) * grain, columns, size_k
    rows, split_k = symbolic.concrete(symbolic.apply(_fastest_wgmma, sizes, loader.multiprocessors))
    # The loads of a step's pieces wait for shared memory together, which `wgmma` keeps busy.
    pieces = 2 * matmul.weight.format.codes_per_byte
    span = pieces * PIECE * (2 if rows <= BOX or (rows, pieces) == (2 * BOX, 2) else 1)
    return Choice("quantized_wgmma", True, rows, 2 * BOX, span, 2 * WARPGROUP, 1, pieces, split_k, stages=8)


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
    """A warp's columns share its work on `x`, which is as much as `spare` more. But every multiprocessor wants some."""
    weight, spare = matmul.weight, 32 if scaling == "x" else 4 if rows <= 8 else 12

    def cost(columns: int) -> int:
        return ceil_div(weight.shape[0], columns * loader.multiprocessors) * (columns + spare)

    columns = min(range(16, _WARP_COLUMNS[rows] + 1, 16), key=cost)
    stage_bytes = columns * (weight.bits + weight.format.high_bits + 2) / 8 + 2 * rows
    span = next((span for span, room in _STAGE_BYTES.items() if span * stage_bytes <= room), 256)
    split_k = _split_k(matmul, loader, rows, columns, span)
    return Choice("quantized_sm90", True, rows, columns, span, 8 * WARP, 1, 1, split_k, 1, 8, columns, scaling)


def _split_k(matmul: MatmulTask, loader: Loader, rows: int, columns: int, span: int) -> int:
    work_tiles = ceil_div(matmul.sizes[0], rows) * ceil_div(matmul.sizes[1], columns)
    return split_k_for(work_tiles, loader.multiprocessors, matmul.sizes[2], span)


@functools.lru_cache(4096)
def _fastest_wgmma(sizes: Shape, multiprocessors: int) -> tuple[int, int]:
    """A tile's rows and the splits of K, by a rough model: decoding takes the same time for any number of rows."""
    rows, columns, size_k = sizes

    def cycles(option: tuple[int, int]) -> float:
        tile_rows, split_k = option
        work_tiles = ceil_div(rows, tile_rows) * ceil_div(columns, 2 * BOX) * split_k
        work = ceil_div(size_k, 2 * BOX * split_k) * (1000 + 6.6 * tile_rows) + 1000 + 16 * tile_rows
        joining = 3000 + rows * columns * split_k / (4 * multiprocessors) if split_k > 1 else 0
        return ceil_div(work_tiles, multiprocessors) * work + joining

    splits = [count for count in _WGMMA_SPLITS if count == 1 or count * LEAST_TURNS * 2 * BOX <= size_k]
    return min(itertools.product(_WGMMA_ROWS, splits), key=cycles)
