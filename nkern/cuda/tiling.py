"""How a task is shared among threads. The choices depend on widths and dtypes, never on the number of rows."""

import math
from dataclasses import dataclass

from nkern.cuda.records import WARP
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import Operand, Task

_RUN_BYTES = 16  # The widest load.
_LINE_BYTES = 128  # What a team's threads should cover with one load each, where the row allows.
_BLOCK = 128
_REGISTERS = 1 << 16  # Of a multiprocessor.
_CLUSTERS = 90  # The capability that brought them.


@dataclass(frozen=True)
class Budget:
    """For one thread of a row kernel: the float32 elements of a row that it holds, and its registers."""

    elements: int
    registers: int


_FORWARD, _BACKWARD = Budget(32, 64), Budget(16, 128)
_BUDGETS = {
    "norm.rms_norm": _FORWARD,
    "norm.layer_norm": _FORWARD,
    "softmax.softmax": _FORWARD,
    "softmax.softmax_bwd": Budget(16, 64),
    "norm.channel_sums": Budget(16, 64),
    "norm.rms_norm_bwd": _BACKWARD,
    "norm.layer_norm_bwd": _BACKWARD,
}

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
    return Tiling(lanes, max(_MAP_RUNS, 4 // lanes), least_blocks=_REGISTERS // (64 * _BLOCK))


def for_rows(task: Task, capability: int) -> Tiling:
    lanes = math.gcd(_widest_run(task), task.width)
    budget, count = _BUDGETS[task.kernel], task.width // lanes
    # Every run takes a predicate, and an address if the operands are strided, so short runs must be fewer.
    most_runs = max(budget.elements * 4 // task.arithmetic.itemsize // lanes, 1)
    narrowest = min(ceil_power(count), _LINE_BYTES // (lanes * _largest_item(task)), WARP)
    team, segments, clustered = max(ceil_power(ceil_div(count, most_runs)), narrowest), 1, False
    if team > _WIDE_TEAMS[0][0]:
        team, clustered = _wide_team(ceil_div(count, most_runs), capability)
        segments = ceil_div(count, team * most_runs)
    bucket = max(most_runs // 4, 1) if count > team * 4 else 1
    runs = ceil_div(count, team * segments * bucket) * bucket
    threads = team if team > WARP else _BLOCK
    least_blocks = _REGISTERS // (budget.registers * threads)
    return Tiling(lanes, runs, threads, team, ceil_div(count, team * runs), clustered, least_blocks)


def _wide_team(needed: int, capability: int) -> tuple[int, bool]:
    """The threads in each block of a team of `needed` or more, and whether the blocks are a cluster."""
    for threads, blocks in _WIDE_TEAMS:
        if threads * blocks >= needed and (blocks == 1 or capability >= _CLUSTERS):
            return threads, blocks > 1
    return _STAGED_BLOCK, False


def _widest_run(task: Task) -> int:
    """How many neighbours every operand can give or take in aligned loads and stores."""
    lanes = _RUN_BYTES // _largest_item(task)
    while lanes > 1 and not all(_takes_runs(operand, lanes) for operand in task.present):
        lanes //= 2
    return lanes


def _largest_item(task: Task) -> int:
    """Weights do not count: a run of theirs can take two loads, from cache."""
    streamed = [operand for operand in task.present if not operand.parameter and operand.access != "broadcast"]
    return max((operand.dtype.itemsize for operand in streamed), default=_RUN_BYTES)


def _takes_runs(operand: Operand, lanes: int) -> bool:
    if operand.access != "contiguous":
        return operand.access == "broadcast" or (operand.access == "repeated" and operand.repeat % lanes == 0)
    distances = operand.skew + operand.offset, operand.pitch, *operand.strides[:-1]
    return math.gcd(*distances) % min(lanes * operand.dtype.itemsize, _RUN_BYTES) == 0
