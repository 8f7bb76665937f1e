"""Which kernel takes attention, and in what tiles. Only the class of a length chooses one."""

from typing import Literal, NamedTuple

from nkern.core import symbolic
from nkern.core.strides import ceil_div
from nkern.cuda.launch.alignment import lines_of, widest_vec
from nkern.cuda.params.hardware import AMPERE, HOPPER, PAIRS, VECTOR_BYTES, WARP
from nkern.cuda.params.mma import BOX, MMA_K, QUAD, WARPGROUP
from nkern.cuda.runtime.kernel import Loader, shared_room
from nkern.ir.attention import AttentionGradientTask, AttentionTask
from nkern.ir.operand import Operand

Task = AttentionTask | AttentionGradientTask
Engine = Literal["sm90", "mma", "plain"]

LEAST_SM90_TOKENS = BOX + 1
"""With fewer queries Hopper's tiles would be half empty, and the other kernels can stack a group's heads."""

_CHANNELS = 32  # Heads are padded to a multiple.
_LONG_TOKENS = 2048  # From here a third warpgroup, to hide the softmax of small heads, is worth its ragged last tile.
_SPLIT_BLOCKS = {1: 8, 2: 8, 4: 4}
"""By a block's warps: how many each multiprocessor should get, in a few waves, before keys are no longer split."""
_LEAST_SPLIT_KEYS, _MOST_SPLITS = 256, 256


class Tiles(NamedTuple):
    """Each of `warps` holds `warp_rows` rows of scores, and takes `columns` of them a step."""

    engine: Engine
    warps: int
    warp_rows: int
    columns: int
    stages: int = 1
    held_stages: int = 1
    """On Hopper, of the operands that change with each step, and of those that change with each work tile."""

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def warpgroups(self) -> int:
        return self.warps * WARP // WARPGROUP

    def padded(self, operand: Operand) -> int:
        return _padded(operand, self.engine)

    def pitch(self, operand: Operand) -> int:
        """Of its rows in shared memory, without TMA. The padding spreads neighbouring rows over the banks."""
        return self.padded(operand) * operand.dtype.itemsize + VECTOR_BYTES


def for_forward(task: AttentionTask, loader: Loader) -> Tiles:
    engine = _engine(task, loader, not task.paging and _suit_tma(task.q, task.k, task.v))
    width = _padded(task.v, engine)
    if engine == "sm90":
        widest = max(width, _padded(task.q, engine))
        columns = 128 if widest <= 128 and not _is_busy(task) else 64
        warps = 12 if widest <= 64 and not _is_busy(task) and _tokens(task) >= _LONG_TOKENS else 8
        return Tiles(engine, warps, 16, columns, 4 if widest <= 64 else 2, 2 if widest <= 128 else 1)
    rows = _tokens(task) * task.group
    if engine == "plain":
        tiles = Tiles(engine, 1, 8, 16) if rows <= 8 else Tiles(engine, 4, _plain_rows(task, width), 32)
    elif rows <= 16:
        tiles = Tiles(engine, 1, 16, 64 if width <= 64 else 32)
    elif not _has_wide_vectors(task.q, task.k, task.v):
        tiles = Tiles(engine, 4, 16, 32)
    else:
        tiles = Tiles(engine, 4, 32 if rows > 64 and width <= 128 and not (task.paging or _is_busy(task)) else 16, 64)
    return _fitted(tiles, loader, tiles.pitch(task.q), tiles.pitch(task.k) + tiles.pitch(task.v))


def for_backward(task: AttentionGradientTask, loader: Loader) -> tuple[Tiles, Tiles]:
    """Of the kernel whose rows are queries, and of the one whose rows are keys."""
    has_registers = max(task.q.shape[-1], task.v.shape[-1]) <= 128  # In a warpgroup, for the sums of d_k and d_v.
    engine = _engine(task, loader, has_registers and _suit_tma(task.q, task.k, task.v, task.grad))
    widths = _padded(task.q, engine), _padded(task.v, engine)
    is_small, shrink = max(widths) <= 64, 1 + _is_busy(task)
    if engine == "sm90":
        queries = Tiles(engine, 8, 16, 128 // shrink, 4 if is_small else 2, 1 + is_small)
        return queries, queries._replace(columns=(128 if is_small else 64) // shrink, held_stages=2)
    if _tokens(task) <= 16 and (task.sequences or task.k.shape[1] <= 16):
        both = (Tiles(engine, 1, 16 if engine == "mma" else 8, 16),) * 2
    elif engine == "plain":
        both = Tiles(engine, 4, _plain_rows(task, widths[0]), 16), Tiles(engine, 4, _plain_rows(task, sum(widths)), 16)
    else:
        columns = 64 if _has_wide_vectors(task.q, task.k, task.v, task.grad) and not _is_busy(task) else 32
        both = Tiles(engine, 4, 32 if is_small else 16, columns), Tiles(engine, 4, 16, columns)
    row_bytes = both[0].pitch(task.q) + both[0].pitch(task.v)
    return _fitted(both[0], loader, row_bytes, row_bytes), _fitted(both[1], loader, row_bytes, row_bytes)


def are_apart(task: AttentionGradientTask, tiles: Tiles) -> bool:
    """Whether d_k and d_v take a launch each, because a thread has no registers for both."""
    sums = ceil_div(tiles.warp_rows, 8) * (tiles.padded(task.q) + tiles.padded(task.v)) // QUAD
    return sums * task.arithmetic.itemsize // 4 > (64 if tiles.engine == "plain" else 128)


def splits_for(task: AttentionTask, tiles: Tiles, work_tiles: int, loader: Loader) -> int:
    """Of the keys. With pages it follows from the table's size, and the kernel shares out the tokens that there are."""
    if tiles.engine == "sm90":
        return 1
    keys = task.paging.capacity if task.paging else task.k.shape[1]
    wanted = loader.multiprocessors * _SPLIT_BLOCKS[tiles.warps]
    most = symbolic.apply(min, keys, task.scores.before + task.q.shape[1]) // _LEAST_SPLIT_KEYS
    return symbolic.apply(min, wanted // work_tiles, most, _MOST_SPLITS)


def vec_of(operand: Operand) -> int:
    return widest_vec(VECTOR_BYTES // operand.dtype.itemsize, operand.shape[-1], operand)


def _engine(task: Task, loader: Loader, suits_sm90: bool) -> Engine:
    if loader.capability < AMPERE or task.q.dtype not in PAIRS or task.k.dtype != task.q.dtype:
        return "plain"
    return "sm90" if loader.capability == HOPPER and suits_sm90 and _tokens(task) >= LEAST_SM90_TOKENS else "mma"


def _suit_tma(*operands: Operand) -> bool:
    return all(x.strides[1] > 0 and lines_of(x.permuted([0, 2, 1, 3])) == 3 for x in operands)


def _tokens(task: Task) -> int:
    """The queries of an average sequence."""
    return ceil_div(task.q.shape[1], task.count) if task.sequences else task.q.shape[1]


def _padded(operand: Operand, engine: Engine) -> int:
    unit = BOX if engine == "sm90" else _CHANNELS
    return symbolic.concrete(ceil_div(operand.shape[-1], unit)) * unit


def _is_busy(task: Task) -> bool:
    """Whether each score needs registers for more than itself."""
    return task.scores.mask is not None or task.scores.softcap is not None


def _has_wide_vectors(*operands: Operand) -> bool:
    return all(vec_of(operand) >= 4 for operand in operands)


def _plain_rows(task: Task, width: int) -> int:
    return 16 if width * task.arithmetic.itemsize <= 512 else 8


def _fitted(tiles: Tiles, loader: Loader, row_bytes: int, column_bytes: int) -> Tiles:
    """Halves the larger side until shared memory has room. At the last, half of a warp's threads have no rows."""
    # With a step's statistics, Ampere's room is within the 99 KiB that every later GPU allows.
    room, least = shared_room(min(loader.capability, AMPERE)), MMA_K if tiles.engine == "mma" else 8
    while tiles.rows * row_bytes + tiles.columns * column_bytes > room:
        if tiles.columns > least and 2 * tiles.columns * column_bytes >= tiles.rows * row_bytes:
            tiles = tiles._replace(columns=tiles.columns // 2)
        elif tiles.warps > 1:
            tiles = tiles._replace(warps=tiles.warps // 2)
        else:
            tiles = tiles._replace(warp_rows=tiles.warp_rows // 2)
    return tiles
