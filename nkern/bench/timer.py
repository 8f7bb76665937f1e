"""How a benchmark puts arrays on a device, and how it times calls there."""

import statistics
import time
from collections.abc import Hashable
from functools import partial
from typing import TypeVar

import numpy as np

import nkern as nk
from nkern.arrays.adapters import AnyArray
from nkern.bench.workloads import Call
from nkern.core import registry

Name = TypeVar("Name", bound=Hashable)


class Rig:
    """Needs nothing but nkern: NumPy arrays on the CPU, `nkern.Array`s elsewhere, and the host's clock."""

    rounds = 5
    batch_seconds = 0.01
    """Long enough to hide the wait for the device at the end of each batch."""

    def __init__(self, device: str) -> None:
        self.device = device

    @property
    def uncached_bytes(self) -> int:
        """Several times what the device's caches hold; but only a token amount for a GPU that the CPU emulates."""
        if self.device == "cpu":
            return 512 << 20
        return (4 if getattr(registry.resolve(self.device), "is_software", False) else 256) << 20

    def put(self, host: np.ndarray) -> AnyArray:
        return host if self.device == "cpu" else nk.asarray(host, device=self.device)

    def gather(self, host: np.ndarray, rows: np.ndarray) -> AnyArray:
        """`host[rows]`, made on the device if `take` can."""
        return self.put(host[rows]) if host.dtype == np.uint8 else nk.take(self.put(host), rows)

    def fetch(self, array: AnyArray) -> np.ndarray:
        return nk.to_numpy(array)

    def copies(self, x: AnyArray) -> list[Call]:
        """The plain ways to copy `x` into memory that is ready for it. The fastest sets the bandwidth."""
        out = nk.copy(x)
        ours = partial(nk.copy, x, out=out)
        return [ours, partial(np.copyto, out, x)] if isinstance(x, np.ndarray) else [ours]

    def seconds(self, call: Call, repeats: int) -> float:
        """The time of one call in a batch of `repeats`."""
        nk.synchronize(self.device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        nk.synchronize(self.device)
        return (time.perf_counter() - start) / repeats

    def race(self, calls: dict[Name, Call]) -> dict[Name, float]:
        """Each call's median time. They take turns, so that a drifting clock or a busy neighbour slows all alike."""
        repeats = {name: self._batch_size(call) for name, call in calls.items()}
        laps = [{name: self.seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(self.rounds)]
        return {name: statistics.median(lap[name] for lap in laps) for name in calls}

    def _batch_size(self, call: Call) -> int:
        call()
        repeats = 1
        while (seconds := self.seconds(call, repeats)) * repeats < self.batch_seconds / 8:
            repeats *= 4
        return max(round(self.batch_seconds / seconds), 1)
