"""A device as the suite uses it: the sizes that suit it, and the copy and the memory that ops are measured by."""

import functools
import math
import time
import tracemalloc
from dataclasses import dataclass
from unittest import mock

import numpy as np

import nkern as nk
from nkern.bench.timer import Rig
from nkern.bench.workloads import Call
from nkern.cli import bench
from nkern.core import registry

_TINY_SHAPE = 128, 256
_TINY_BYTES = 1 << 16


@dataclass(frozen=True)
class Stand(Rig):
    device: str
    rounds: int = Rig.rounds
    tiny: bool = False
    """For finding errors: the figures then mean nothing."""

    @property
    def is_emulated(self) -> bool:
        return getattr(registry.resolve(self.device), "is_software", False)

    @property
    def is_slow(self) -> bool:
        return self.tiny or self.is_emulated

    @property
    def shape(self) -> tuple[int, int]:
        """Tokens and model width, as in `nkern bench`."""
        return _TINY_SHAPE if self.tiny else bench.shape_for(registry.resolve(self.device))

    @property
    def uncached_bytes(self) -> int:
        return _TINY_BYTES if self.tiny else super().uncached_bytes

    def wall_time(self, call: Call) -> float:
        """In the fastest batch, as other work on the machine can only add to one."""
        repeats = self._batch_size(call)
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
        seconds = self.race({"op": call, "copy": _fastest_copy(self, dtype)})
        copied = 2 * math.prod(self.shape) * np.dtype(dtype).itemsize
        return (nbytes / seconds["op"]) / (copied / seconds["copy"])

    def peak_bytes(self, call: Call) -> int:
        """What `call` allocates on the device. An op holds its results and temporaries until it ends."""
        if self.device == "cpu":
            return _peak_host_bytes(call)
        device = registry.resolve(self.device)
        with mock.patch.object(device, "allocate", wraps=device.allocate) as allocate:
            call()
        nk.synchronize(self.device)
        return sum(each.args[0] for each in allocate.call_args_list)


@functools.lru_cache(1)
def _fastest_copy(stand: Stand, dtype: str) -> Call:
    seconds = stand.race({copy: copy for copy in stand.copies(stand.put(np.ones(stand.shape, dtype)))})
    return min(seconds, key=seconds.__getitem__)


def _peak_host_bytes(call: Call) -> int:
    call()  # The first call of its kind also keeps a plan.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
