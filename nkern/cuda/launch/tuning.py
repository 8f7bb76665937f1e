"""How a task is shared among threads. The choices depend on widths, dtypes and strides, not on the number of rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from nkern.core import symbolic
from nkern.core.strides import ceil_div, ceil_power
from nkern.cuda.launch import clusters
from nkern.cuda.launch.alignment import can_be_ragged, has_plain_lines, is_data, largest_item, patch_height, task_vec
from nkern.cuda.params.hardware import AMPERE, HOPPER, PORTABLE_CLUSTER, REGISTERS, SECTOR_BYTES, VECTOR_BYTES, WARP
from nkern.cuda.params.views import STAGES
from nkern.cuda.runtime.kernel import Loader, shared_room
from nkern.ir.operand import Operand
from nkern.ir.task import GridTask, RowTask

_LINE_BYTES = 128  # What a row group's threads should cover with one load each, where the row allows.
_BLOCK = 128


class RegisterBudget(NamedTuple):
    """What a thread of a row kernel takes."""

    elements: int
    """Of float32, from each input."""
    registers: int
    groups: tuple[tuple[int, int], ...] = ((256, 1), (512, 1), (256, 8), (512, 8), (512, 16), (1024, 16))
    """Threads a block and blocks a cluster, in order of preference. Small blocks overlap their loads and stores."""


_ONE_INPUT, _SEVERAL_INPUTS = RegisterBudget(32, 64), RegisterBudget(16, 64)
_GRADIENTS = RegisterBudget(16, 128, ((512, 1), (512, 8), (512, 16)))
_NARROW_GRADIENTS, _NARROW = RegisterBudget(8, 64), (513, 2048)
"""For rows of so many words, which would otherwise be shared by only a few warps."""
_WIDE_TWO_PASSES = RegisterBudget(64, 128, ((256, 16),))
_WIDE_TWO_PASS_GRADIENTS = RegisterBudget(32, 250, ((256, 1), (256, 8), (256, 16)))
"""A cluster's passes are slow, so these give a wide row to fewer threads."""
_WARP_SPLITS = RegisterBudget(64, 96)
_ACROSS = RegisterBudget(16, 64), RegisterBudget(32, 80)
"""For short rows that lie side by side, and for long ones."""
_SHORT_ACROSS = 256
_GROUPS_ACROSS = 16  # The fewest in a block, so that a warp's load takes whole sectors.
_MAP_REGISTERS = 64
_MAP_BYTES = 32  # Of each operand, for one thread. Fewer would not repay the work of finding them.
_STACK_HEIGHT, _STACK_GROUP, _STACK_REGISTERS, _STACK_OPERANDS = 4, 4, 128, 4
_PATCH_HEIGHT = 4, 8
"""The second is for sums over rows that are all folded, which have too few registers for long vectors anyway."""
_REDUCE_BLOCK, _REDUCE_SPLITS = 256, 32
_REDUCE_THREADS = 64  # For each multiprocessor.
_SMALL_BLOCK, _LARGE_BLOCK = 256, 512
_WIDEST_ACROSS = 1 << 16  # Each split gathers every other's total, which costs the square of their count.


@dataclass(frozen=True)
class Tiling:
    """A block has `threads` threads, and each holds `vecs_per_thread` vectors of `vec` neighbours."""

    vec: int
    vecs_per_thread: int
    threads: int = _BLOCK
    threads_per_row: int = 1
    """Threads of a block that share a row."""
    splits: int = 1
    """Blocks that share a row."""
    clustered: bool = False
    min_blocks_per_sm: int = 1
    """How many blocks must fit on a multiprocessor, which caps a thread's registers."""
    queued: bool = False
    across: bool = False
    ragged: bool = False
    """Whether each row's vectors start where its address suits them: see `templates.columns`."""
    height: int = 0
    """How many of a thread's vectors lie above one another: in a transposed map, or in a folded row."""

    @property
    def vectors(self) -> int:
        """Of a Tile."""
        return self.vecs_per_thread * self.vec + 1 if self.ragged else self.vecs_per_thread

    @property
    def multi_launch(self) -> bool:
        return self.splits > 1 and not self.clustered

    @property
    def shares(self) -> int:
        """How many warps meet in each pass; or across rows, how many threads and then row groups of a cluster."""
        if self.across:
            return self.threads + self.threads // self.threads_per_row * self.splits * self.clustered
        return self.threads_per_row // WARP * (self.splits if self.clustered else 1)

    def misalignments(self, operand: Operand) -> int:
        """Vectors of less than 16 bytes may start this far into 16."""
        return -self.vec * operand.dtype.itemsize % VECTOR_BYTES

    def stage_bytes(self, operand: Operand) -> int:
        row_bytes = self.threads_per_row * self.vecs_per_thread * self.vec * operand.dtype.itemsize
        return ceil_div(row_bytes + self.misalignments(operand), VECTOR_BYTES) * VECTOR_BYTES


def for_map(task: GridTask) -> Tiling:
    vec = task_vec(task)
    # Many operands have no registers for more, and transposed ones ran slower.
    most_vecs = 8 if len(task.present) > 3 or any(x.is_transposed for x in task.present) else 16
    halves = 2 if any(x.extra_axis.paired and not x.is_interleaved for x in task.present) else 1
    vecs_per_thread = min(max(_MAP_BYTES // (vec * largest_item(task)), 2), most_vecs) // halves
    return Tiling(vec, vecs_per_thread, min_blocks_per_sm=REGISTERS // (_MAP_REGISTERS * _BLOCK))


def for_stacks(task: GridTask) -> Tiling | None:
    """A better one for a transposed map, if its sizes and alignment allow: see `can_stack`."""
    is_transposed = any(x.is_transposed for x in task.present)
    if not is_transposed or len(task.present) > _STACK_OPERANDS or not has_plain_lines(task):
        return None
    vec = VECTOR_BYTES // largest_item(task)
    height = min(vec, _STACK_HEIGHT)
    return Tiling(vec, height, min_blocks_per_sm=REGISTERS // (_STACK_REGISTERS * _BLOCK), height=height)


def map_group(task: GridTask, count: int, tiles: Tiling) -> int:
    """Threads that share a stretch of a row of `count` vectors. Transposed rows meet in L1 if a block has many."""
    if tiles.height:
        return min(ceil_power(count), _STACK_GROUP)
    most = SECTOR_BYTES // largest_item(task) if any(x.is_transposed for x in task.present) else tiles.threads
    return min(ceil_power(ceil_div(count, tiles.vecs_per_thread)), most)


def for_reduction(task: GridTask, multiprocessors: int) -> Tiling:
    """The `threads_per_row` shares K of one vector of columns."""
    vec = symbolic.gcd(task_vec(task), task.width)
    wanted = ceil_power(multiprocessors) * _REDUCE_THREADS
    split_k = min(max(wanted // ceil_power(task.width // vec), 1), _REDUCE_SPLITS)
    return Tiling(vec, 1, _REDUCE_BLOCK, split_k)


def for_rows(task: RowTask, loader: Loader) -> Tiling:
    if task.lies_across and task.width <= _WIDEST_ACROSS:
        return _across(task, loader)
    vec = symbolic.gcd(task_vec(task), task.width)
    if ragged := _is_ragged(task, vec):
        vec = VECTOR_BYTES // largest_item(task)
    all_folded = all(x.access == "folded" for x in task.present if is_data(x))
    budget, height = _budget(task, vec), patch_height(task, _PATCH_HEIGHT[bool(task.sums) and all_folded])
    elements = budget.elements * 4 // task.arithmetic.itemsize
    vec = min(vec, elements // max(height, 1))
    count, most_vecs = task.width // vec - 2 * ragged, elements // vec  # Each edge takes a vector's columns at least.
    # A loop's overhead wants more 16-bit vectors to a thread.
    line_bytes = _LINE_BYTES // 2 if task.summing and largest_item(task) == 2 else _LINE_BYTES
    narrowest = WARP if ragged else min(ceil_power(count), line_bytes // (vec * largest_item(task)), WARP)
    needed = ceil_div(count, most_vecs)
    threads_per_row, splits, clustered = max(ceil_power(needed), narrowest), 1, False
    if threads_per_row > WARP:
        most_threads, clustered = _wide_group(budget, needed, loader)
        splits = ceil_div(needed, most_threads)
        if splits > 1 and task.only_reduces:
            return replace(_by_warps(task, vec, count), ragged=ragged)
        if clustered and task.summing:  # Each block fills a multiprocessor, and a cluster lies in one GPC of 16 or 18.
            splits = ceil_power(splits)
        threads_per_row = ceil_div(needed, splits * WARP) * WARP
    bucket = max(most_vecs // 4 if count > threads_per_row * 4 else 0, height, 1)
    vecs_per_thread = ceil_div(count, threads_per_row * splits * bucket) * bucket
    threads = threads_per_row if threads_per_row > WARP else _BLOCK
    splits = ceil_div(count, threads_per_row * vecs_per_thread)
    min_blocks_per_sm = max(REGISTERS // (budget.registers * threads), 1)
    tiles = Tiling(vec, vecs_per_thread, threads, threads_per_row, splits, clustered, min_blocks_per_sm)
    return replace(tiles, queued=not height and _queues(task, tiles, loader.capability), ragged=ragged, height=height)


def for_totals(tiles: Tiling) -> Tiling:
    """Of the launch that only combines the shares of these splits."""
    threads_per_row = WARP if tiles.splits <= _SMALL_BLOCK else _LARGE_BLOCK
    return Tiling(1 if tiles.ragged else tiles.vec, 1, max(threads_per_row, _BLOCK), threads_per_row)


def fetches_ahead(task: RowTask, tiles: Tiling) -> bool:
    """Whether a row group that takes one row should fetch a later one.

    Small row groups are many, and some are always loading. That is not enough where they spend long on other work, as
    with vectors of one element, with edges, or with two passes and parameters to load. Rows of float32 keep memory
    busy as it is, and ran slower.
    """
    is_large = tiles.threads > _SMALL_BLOCK or tiles.splits > PORTABLE_CLUSTER
    is_slow = is_large or tiles.vec == 1 or tiles.ragged or (task.passes > 1 and any(x.parameter for x in task.present))
    return is_slow and tiles.clustered and not tiles.across and largest_item(task) == 2


def queueable(task: RowTask) -> list[Operand]:
    return [x for x in task.inputs.values() if x and not x.parameter and x.access == "contiguous"]


def _is_ragged(task: RowTask, vec: int) -> bool:
    """Float32 keeps up with memory an element at a time. A sum over rows must keep its columns from row to row."""
    widest = VECTOR_BYTES // 2
    is_slow = largest_item(task) == 2 and vec <= 2 and task.width >= WARP * widest
    return is_slow and not task.summing and can_be_ragged(task, widest)


def _budget(task: RowTask, vec: int) -> RegisterBudget:
    words, two_passes = task.width * task.arithmetic.itemsize // 4, task.passes > 1 and vec > 1
    if task.sums:
        if task.summing and _NARROW[0] <= words <= _NARROW[1] and vec > 1:
            return _NARROW_GRADIENTS
        is_wide = task.summing and words > _GRADIENTS.elements * _LARGE_BLOCK
        return _WIDE_TWO_PASS_GRADIENTS if is_wide and two_passes else _GRADIENTS
    blocks, is_16_bit = words / (_ONE_INPUT.elements * _LARGE_BLOCK), largest_item(task) == 2
    # Inputs that are added at once fit in one input's registers, which spares such rows the slow, largest blocks.
    is_squeezed = is_16_bit and task.passes == 1 and PORTABLE_CLUSTER < blocks <= 2 * PORTABLE_CLUSTER
    inputs = 1 if is_squeezed else sum(map(is_data, task.inputs.values()))
    if _is_scattered(task, vec) or max(inputs, task.live_tiles) > 1:
        return _SEVERAL_INPUTS
    is_wide = (PORTABLE_CLUSTER if is_16_bit else 1) < blocks <= 2 * PORTABLE_CLUSTER
    return _WIDE_TWO_PASSES if is_wide and two_passes else _ONE_INPUT


def _is_scattered(task: RowTask, vec: int) -> bool:
    """Whether short vectors each load a weight, which takes as many registers as a second input.

    Where that would spread a row over a cluster, only a weight that each vector must divide to find is worth it.
    """
    fits = task.width <= _SEVERAL_INPUTS.elements * _LARGE_BLOCK
    return vec < 4 and any(x.access == "repeated" or (x.parameter and fits) for x in task.present)


def _by_warps(task: RowTask, vec: int, count: int) -> Tiling:
    """A row that is not written back need not be held whole, so each warp reduces a split and waits for nobody."""
    vecs_per_thread = _WARP_SPLITS.elements * 4 // (task.arithmetic.itemsize * vec)
    splits = ceil_div(count, WARP * vecs_per_thread)
    min_blocks_per_sm = REGISTERS // (_WARP_SPLITS.registers * _BLOCK)
    return Tiling(vec, vecs_per_thread, _BLOCK, WARP, splits, min_blocks_per_sm=min_blocks_per_sm)


def _across(task: RowTask, loader: Loader) -> Tiling:
    """Without clusters, a larger block spares more rows the launches that splits take."""
    budget = _ACROSS[task.width > _SHORT_ACROSS]
    most_vecs = budget.elements * 4 // task.arithmetic.itemsize
    most_threads = _SMALL_BLOCK if loader.capability >= HOPPER else _LARGE_BLOCK
    threads_per_row = min(ceil_power(ceil_div(task.width, most_vecs)), most_threads // _GROUPS_ACROSS)
    splits, bucket = ceil_div(task.width, threads_per_row * most_vecs), min(most_vecs // 4, ceil_power(task.width))
    vecs_per_thread = ceil_div(task.width, threads_per_row * splits * bucket) * bucket
    threads = min(max(threads_per_row * WARP, _BLOCK), most_threads)
    min_blocks_per_sm = REGISTERS // (budget.registers * threads)
    clustered = splits > 1 and clusters.fits(loader, splits)
    return Tiling(1, vecs_per_thread, threads, threads_per_row, splits, clustered, min_blocks_per_sm, across=True)


def _queues(task: RowTask, tiles: Tiling, capability: int) -> bool:
    """Only a row group that takes many rows can have a queue.

    Narrow rows ran slower with it, and float32 gained only where blocks share a multiprocessor.
    """
    if not (task.summing and task.writing and capability >= AMPERE):
        return False
    nbytes = sum(map(tiles.stage_bytes, queueable(task)))
    fits = tiles.min_blocks_per_sm * tiles.threads // tiles.threads_per_row * STAGES * nbytes <= shared_room(capability)
    if largest_item(task) == 2:
        return fits and tiles.threads_per_row >= WARP
    return fits and tiles.threads_per_row > WARP and tiles.vec > 1 and tiles.min_blocks_per_sm > 1


def _wide_group(budget: RegisterBudget, needed: int, loader: Loader) -> tuple[int, bool]:
    """The most threads in each block of a row group of `needed` or more, and whether the blocks are a cluster."""
    for threads, blocks in budget.groups:
        if threads * blocks >= needed and clusters.fits(loader, blocks):
            return threads, blocks > 1
    return _SMALL_BLOCK, False
