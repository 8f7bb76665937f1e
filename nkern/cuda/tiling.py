"""How a task is shared among threads. The choices depend on widths and dtypes, never on the number of rows."""

import math
from dataclasses import dataclass

from nkern.cuda.records import HOPPER, WARP
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import Operand, Task

_RUN_BYTES = 16  # The widest load.
_LINE_BYTES = 128  # What a team's threads should cover with one load each, where the row allows.
_BLOCK = 128
_REGISTERS = 1 << 16  # Of a multiprocessor.


# A thread of a row kernel holds this many float32 elements of one input, or half as many of each of several.
_ELEMENTS = 32
_USUAL_REGISTERS = 64
_MORE_REGISTERS = {"norm.rms_norm_bwd": 128, "norm.layer_norm_bwd": 128}

_WIDE_TEAMS = ((256, 1), (512, 1), (256, 8), (512, 8), (512, 16))
"""Threads a block and blocks a cluster, in order of preference. Small blocks overlap their loads and stores."""
_STAGED_BLOCK = 256
_MAP_RUNS = 2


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

    @property
    def staged(self) -> bool:
        return self.segments > 1 and not self.clustered


def for_map(task: Task) -> Tiling:
    lanes = _widest_run(task)
    if task.kernel == "movement.fold":  # It has few elements, and keeps many loads in flight by itself.
        return Tiling(lanes, 1)
    return Tiling(lanes, max(_MAP_RUNS, 4 // lanes), least_blocks=_REGISTERS // (_USUAL_REGISTERS * _BLOCK))


def for_rows(task: Task, capability: int) -> Tiling:
    lanes = math.gcd(_widest_run(task), task.width)
    count, several = task.width // lanes, sum(map(_is_streamed, task.inputs.values())) > 1
    most_runs = max(_ELEMENTS * 4 // (task.arithmetic.itemsize * (1 + several) * lanes), 1)
    narrowest = min(ceil_power(count), _LINE_BYTES // (lanes * _largest_item(task)), WARP)
    team, segments, clustered = max(ceil_power(ceil_div(count, most_runs)), narrowest), 1, False
    if team > _WIDE_TEAMS[0][0]:
        team, clustered = _wide_team(ceil_div(count, most_runs), capability)
        segments = ceil_div(count, team * most_runs)
    bucket = max(most_runs // 4, 1) if count > team * 4 else 1
    runs = ceil_div(count, team * segments * bucket) * bucket
    threads = team if team > WARP else _BLOCK
    least_blocks = _REGISTERS // (_MORE_REGISTERS.get(task.kernel, _USUAL_REGISTERS) * threads)
    return Tiling(lanes, runs, threads, team, ceil_div(count, team * runs), clustered, least_blocks)


def _wide_team(needed: int, capability: int) -> tuple[int, bool]:
    """The threads in each block of a team of `needed` or more, and whether the blocks are a cluster."""
    for threads, blocks in _WIDE_TEAMS:
        if threads * blocks >= needed and (blocks == 1 or capability >= HOPPER):
            return threads, blocks > 1
    return _STAGED_BLOCK, False


def _widest_run(task: Task) -> int:
    """How many neighbours every operand can give or take in aligned loads and stores."""
    lanes = _RUN_BYTES // _largest_item(task)
    while lanes > 1 and not all(_takes_runs(operand, lanes) for operand in task.present):
        lanes //= 2
    return lanes


def _is_streamed(operand: Operand | None) -> bool:
    return operand is not None and not operand.parameter and operand.access != "broadcast"


def _largest_item(task: Task) -> int:
    """Weights do not count: a run of theirs can take two loads, from cache."""
    return max((operand.dtype.itemsize for operand in task.present if _is_streamed(operand)), default=_RUN_BYTES)


def _takes_runs(operand: Operand, lanes: int) -> bool:
    if operand.access != "contiguous":
        return operand.access == "broadcast" or (operand.access == "repeated" and operand.repeat % lanes == 0)
    distances = operand.skew + operand.offset, operand.pitch, *operand.strides[:-1]
    return math.gcd(*distances) % min(lanes * operand.dtype.itemsize, _RUN_BYTES) == 0
