"""How a task is shared among threads. The choices depend on widths, dtypes and strides, not on the number of rows."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from nkern.cuda import clusters
from nkern.cuda.kernels import Loader, shared_room
from nkern.cuda.records import AMPERE, HOPPER, PORTABLE_CLUSTER, RUN_BYTES, SECTOR_BYTES, SLOTS, WARP
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import Operand, Task

_LINE_BYTES = 128  # What a team's threads should cover with one load each, where the row allows.
_BLOCK = 128
_REGISTERS = 1 << 16  # Of a multiprocessor.


class _Appetite(NamedTuple):
    """What a thread of a row kernel takes."""

    elements: int
    """Of float32, from each input."""
    registers: int
    teams: tuple[tuple[int, int], ...] = ((256, 1), (512, 1), (256, 8), (512, 8), (512, 16), (1024, 16))
    """Threads a block and blocks a cluster, in order of preference. Small blocks overlap their loads and stores."""


_ONE_INPUT, _SEVERAL_INPUTS = _Appetite(32, 64), _Appetite(16, 64)
_GRADIENTS = _Appetite(16, 128, ((512, 1), (512, 8), (512, 16)))
_NARROW_GRADIENTS, _NARROW = _Appetite(8, 64), range(513, 2049)
"""For rows of so many words, which would otherwise be shared by only a few warps."""
_WIDE_TWO_ROUNDS = _Appetite(64, 128, ((256, 16),))
_WIDE_TWO_ROUND_GRADIENTS = _Appetite(32, 250, ((256, 1), (256, 8), (256, 16)))
"""A cluster's rounds are slow, so these give a wide row to fewer threads."""
_ACROSS = _Appetite(16, 64), _Appetite(32, 80)
"""For short rows that lie side by side, and for long ones."""
_SHORT_ACROSS = 256
_TEAMS_ACROSS = 16  # The fewest in a block, so that a warp's load takes whole sectors.
_MAP_REGISTERS = 64
_MAP_BYTES = 32  # Of each operand, for one thread. Fewer would not repay the work of finding them.
_FOLD_BLOCK, _FOLD_SLICES = 256, 32
_FOLD_THREADS = 64  # For each multiprocessor.
_SMALL_BLOCK, _LARGE_BLOCK = 256, 512
_WIDEST_ACROSS = 1 << 16  # Each segment gathers every other's total, which costs the square of their count.


@dataclass(frozen=True)
class Tiling:
    """A block has `threads` threads, and each holds `runs` runs of `lanes` neighbours."""

    lanes: int
    runs: int
    threads: int = _BLOCK
    team: int = 1
    """Threads of a block that share a row."""
    segments: int = 1
    """Blocks that share a row."""
    clustered: bool = False
    least_blocks: int = 1
    """How many blocks must fit on a multiprocessor, which caps a thread's registers."""
    queued: bool = False
    across: bool = False

    @property
    def staged(self) -> bool:
        return self.segments > 1 and not self.clustered

    @property
    def shares(self) -> int:
        """How many warps meet in each round; or across rows, how many threads and then teams of a cluster."""
        if self.across:
            return self.threads + self.threads // self.team * self.segments * self.clustered
        return self.team // WARP * (self.segments if self.clustered else 1)

    def skews(self, operand: Operand) -> int:
        """Runs of less than 16 bytes may start this far into 16."""
        return -self.lanes * operand.dtype.itemsize % RUN_BYTES

    def slot_bytes(self, operand: Operand) -> int:
        row_bytes = self.team * self.runs * self.lanes * operand.dtype.itemsize
        return ceil_div(row_bytes + self.skews(operand), RUN_BYTES) * RUN_BYTES


def for_map(task: Task) -> Tiling:
    lanes = _widest_run(task)
    # Many operands have no registers for more, and transposed ones ran slower.
    most_runs = 8 if len(task.present) > 3 or any(x.is_transposed for x in task.present) else 16
    runs = min(max(_MAP_BYTES // (lanes * _largest_item(task)), 2), most_runs)
    return Tiling(lanes, runs, least_blocks=_REGISTERS // (_MAP_REGISTERS * _BLOCK))


def map_team(task: Task, count: int, tiles: Tiling) -> int:
    """Threads that share a stretch of a row of `count` runs. Transposed rows meet in L1 if a block has many of them."""
    most = SECTOR_BYTES // _largest_item(task) if any(x.is_transposed for x in task.present) else tiles.threads
    return min(ceil_power(ceil_div(count, tiles.runs)), most)


def for_fold(task: Task, multiprocessors: int) -> Tiling:
    """The `team` shares the depth of one run of columns."""
    lanes = math.gcd(_widest_run(task), task.width)
    wanted = ceil_power(multiprocessors) * _FOLD_THREADS
    slices = min(max(wanted // ceil_power(task.width // lanes), 1), _FOLD_SLICES)
    return Tiling(lanes, 1, _FOLD_BLOCK, slices)


def for_rows(task: Task, loader: Loader) -> Tiling:
    if task.lies_across and task.width <= _WIDEST_ACROSS:
        return _across(task, loader)
    lanes = math.gcd(_widest_run(task), task.width)
    count, appetite = task.width // lanes, _appetite(task, lanes)
    most_runs = max(appetite.elements * 4 // (task.arithmetic.itemsize * lanes), 1)
    # A loop's overhead wants more 16-bit runs to a thread.
    line_bytes = _LINE_BYTES // 2 if task.summing and _largest_item(task) == 2 else _LINE_BYTES
    narrowest = min(ceil_power(count), line_bytes // (lanes * _largest_item(task)), WARP)
    needed = ceil_div(count, most_runs)
    team, segments, clustered = max(ceil_power(needed), narrowest), 1, False
    if team > WARP:
        most_threads, clustered = _wide_team(appetite, needed, loader)
        segments = ceil_div(needed, most_threads)
        if clustered and task.summing:  # Each block fills a multiprocessor, and a cluster lies in one GPC of 16 or 18.
            segments = ceil_power(segments)
        team = ceil_div(needed, segments * WARP) * WARP
    bucket = max(most_runs // 4, 1) if count > team * 4 else 1
    runs = ceil_div(count, team * segments * bucket) * bucket
    threads, segments = team if team > WARP else _BLOCK, ceil_div(count, team * runs)
    least_blocks = max(_REGISTERS // (appetite.registers * threads), 1)
    tiles = Tiling(lanes, runs, threads, team, segments, clustered, least_blocks)
    return replace(tiles, queued=_queues(task, tiles, loader.capability))


def fetches_ahead(task: Task, tiles: Tiling) -> bool:
    """Whether a team that takes one row should fetch a later one.

    Small teams are many, and some are always loading. That is not enough where they spend long on other work, as
    with runs of one element, or with layer norm's two rounds and two parameters. Rows of float32 keep memory busy
    as it is, and ran slower.
    """
    is_large = tiles.threads > _SMALL_BLOCK or tiles.segments > PORTABLE_CLUSTER
    is_slow = is_large or tiles.lanes == 1 or task.kernel == "norm.layer_norm"
    return is_slow and tiles.clustered and not tiles.across and _largest_item(task) == 2


def queueable(task: Task) -> list[Operand]:
    return [x for x in task.inputs.values() if x and not x.parameter and x.access == "contiguous"]


def check_alignment(operand: Operand) -> None:
    if math.gcd(operand.skew + operand.offset, operand.pitch, *operand.strides) % operand.dtype.itemsize:
        raise ValueError(f"{operand.name} is not aligned to its {operand.dtype} elements, which CUDA needs")


def _appetite(task: Task, lanes: int) -> _Appetite:
    words, two_rounds = task.width * task.arithmetic.itemsize // 4, task.rounds > 1 and lanes > 1
    if task.kernel.endswith("norm_bwd"):
        if task.summing and words in _NARROW and lanes > 1:
            return _NARROW_GRADIENTS
        is_wide = task.summing and words > _GRADIENTS.elements * _LARGE_BLOCK
        return _WIDE_TWO_ROUND_GRADIENTS if is_wide and two_rounds else _GRADIENTS
    if _is_scattered(task, lanes) or sum(map(_is_streamed, task.inputs.values())) > 1:
        return _SEVERAL_INPUTS
    blocks = words / (_ONE_INPUT.elements * _LARGE_BLOCK)
    is_wide = (PORTABLE_CLUSTER if _largest_item(task) == 2 else 1) < blocks <= 2 * PORTABLE_CLUSTER
    return _WIDE_TWO_ROUNDS if is_wide and two_rounds else _ONE_INPUT


def _is_scattered(task: Task, lanes: int) -> bool:
    """Whether short runs each load a weight, which takes as many registers as a second input.

    Where that would spread a row over a cluster, only a weight that each run must divide to find is worth it.
    """
    fits = task.width <= _SEVERAL_INPUTS.elements * _LARGE_BLOCK
    return lanes < 4 and any(x.access == "repeated" or (x.parameter and fits) for x in task.present)


def _across(task: Task, loader: Loader) -> Tiling:
    """Without clusters, a larger block spares more rows the launches that segments take."""
    appetite = _ACROSS[task.width > _SHORT_ACROSS]
    most_runs = appetite.elements * 4 // task.arithmetic.itemsize
    most_threads = _SMALL_BLOCK if loader.capability >= HOPPER else _LARGE_BLOCK
    team = min(ceil_power(ceil_div(task.width, most_runs)), most_threads // _TEAMS_ACROSS)
    segments, bucket = ceil_div(task.width, team * most_runs), min(most_runs // 4, ceil_power(task.width))
    runs = ceil_div(task.width, team * segments * bucket) * bucket
    threads = min(max(team * WARP, _BLOCK), most_threads)
    least_blocks = _REGISTERS // (appetite.registers * threads)
    clustered = segments > 1 and clusters.fits(loader, segments)
    return Tiling(1, runs, threads, team, segments, clustered, least_blocks, across=True)


def _queues(task: Task, tiles: Tiling, capability: int) -> bool:
    """Only a team that takes many rows can have a queue.

    Narrow rows ran slower with it, and float32 gained only where blocks share a multiprocessor.
    """
    if not (task.summing and task.writing and capability >= AMPERE):
        return False
    nbytes = sum(map(tiles.slot_bytes, queueable(task)))
    fits = tiles.least_blocks * tiles.threads // tiles.team * SLOTS * nbytes <= shared_room(capability)
    if _largest_item(task) == 2:
        return fits and tiles.team >= WARP
    return fits and tiles.team > WARP and tiles.lanes > 1 and tiles.least_blocks > 1


def _wide_team(appetite: _Appetite, needed: int, loader: Loader) -> tuple[int, bool]:
    """The most threads in each block of a team of `needed` or more, and whether the blocks are a cluster."""
    for threads, blocks in appetite.teams:
        if threads * blocks >= needed and clusters.fits(loader, blocks):
            return threads, blocks > 1
    return _SMALL_BLOCK, False


def _widest_run(task: Task) -> int:
    """How many neighbours every operand can give or take in aligned loads and stores."""
    lanes = RUN_BYTES // _largest_item(task)
    while lanes > 1 and not all(takes_runs(operand, lanes) for operand in task.present):
        lanes //= 2
    return lanes


def _is_streamed(operand: Operand | None) -> bool:
    return operand is not None and not operand.parameter and operand.access != "broadcast"


def _largest_item(task: Task) -> int:
    """Weights do not count: a run of theirs can take two loads, from cache."""
    return max((operand.dtype.itemsize for operand in task.present if _is_streamed(operand)), default=RUN_BYTES)


def takes_runs(operand: Operand, lanes: int) -> bool:
    if operand.access != "contiguous":
        return operand.access == "broadcast" or (operand.access == "repeated" and operand.repeat % lanes == 0)
    distances = operand.skew + operand.offset, operand.pitch, *operand.strides[:-1]
    return math.gcd(*distances) % min(lanes * operand.dtype.itemsize, RUN_BYTES) == 0
