"""The suite's figures for a call: its time, its share of a copy's bandwidth, and its memory."""

import functools
import math
import time
import tracemalloc

import numpy as np

from benchmarks import compat
from nkern.bench.timer import Call, Timer

_TINY_SHAPE = 128, 256
_TINY_BYTES = 1 << 16


class SuiteTimer(Timer):
    def __init__(self, device: str, rounds: int = Timer.rounds, tiny: bool = False) -> None:
        """`tiny` is for finding errors: the figures then mean nothing."""
        super().__init__(device, compat.is_software(device))
        self.rounds, self.tiny = rounds, tiny

    @property
    def is_slow(self) -> bool:
        return self.tiny or self.is_software

    @property
    def shape(self) -> tuple[int, int]:
        return _TINY_SHAPE if self.tiny else super().shape

    @property
    def uncached_bytes(self) -> int:
        return _TINY_BYTES if self.tiny else super().uncached_bytes

    def wall_time(self, call: Call) -> float:
        """In the fastest batch, as other work on the machine can only add to one."""
        repeats = self.batch_size(call)
        return min(self.seconds(call, repeats) for _ in range(self.rounds))

    def processor_time(self, call: Call) -> float:
        """Of all this process's threads together. It leaves out the waits for a core."""
        call()
        repeats = 1
        while True:
            start = time.process_time()
            self.seconds(call, repeats)
            if (spent := time.process_time() - start) >= self.batch_seconds:
                return spent / repeats
            repeats *= 3

    def share_of_a_copy(self, call: Call, nbytes: int, dtype: str) -> float:
        """The rate at which `call` moves `nbytes`, over that of the fastest copy of an array of `shape`."""
        seconds = self.compare({"op": call, "copy": _fastest_copy(self, dtype)})
        copied = 2 * math.prod(self.shape) * np.dtype(dtype).itemsize
        return (nbytes / seconds["op"]) / (copied / seconds["copy"])

    def peak_bytes(self, call: Call) -> int:
        """What `call` allocates on the device. An op holds its results and temporaries until it ends."""
        if self.device != "cpu":
            return compat.allocated_bytes(self.device, call)
        call()  # The first call of its kind also keeps a plan.
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


timer_of = functools.cache(SuiteTimer)


@functools.lru_cache(1)
def _fastest_copy(timer: Timer, dtype: str) -> Call:
    return timer.fastest_copy(timer.put(np.ones(timer.shape, dtype)))
