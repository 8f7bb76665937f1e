"""How a benchmark puts arrays on a device, and how it times calls there."""

import statistics
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np

import nkern as nk

AnyArray = Any
Call = Callable[..., Any]
Name = TypeVar("Name", bound=Hashable)


class Timer:
    """Needs nothing but nkern: NumPy arrays on the CPU, `nkern.Array`s elsewhere, and the host's clock."""

    rounds = 5
    batch_seconds = 0.01
    """Long enough to hide the wait for the device at the end of each batch."""

    def __init__(self, device: str, is_software: bool = False) -> None:
        """`is_software` is for a GPU that the CPU emulates, which gets only token sizes."""
        self.device, self.is_software = device, is_software

    @property
    def shape(self) -> tuple[int, int]:
        """Tokens and model width, too large for the device's caches."""
        return (256, 1024) if self.is_software else (4096 if self.device == "cpu" else 16384, 4096)

    @property
    def many_rows(self) -> int:
        """Enough for a matmul's arithmetic to take longer than reading its weight."""
        return max(self.shape[0] // 16, 128)

    @property
    def uncached_bytes(self) -> int:
        """Several times what the device's caches hold."""
        return (4 if self.is_software else 512 if self.device == "cpu" else 256) << 20

    def put(self, host: np.ndarray) -> AnyArray:
        return host if self.device == "cpu" else nk.asarray(host, device=self.device)

    def gather(self, host: np.ndarray, rows: np.ndarray) -> AnyArray:
        """`host[rows]`, made on the device if `take` can."""
        return self.put(host[rows]) if host.dtype == np.uint8 else nk.take(self.put(host), rows)

    def fetch(self, array: AnyArray) -> np.ndarray:
        return nk.to_numpy(array)

    def copies(self, x: AnyArray) -> list[Call]:
        """The plain ways to copy `x` into memory that is ready for it."""
        out = nk.copy(x)
        ours = partial(nk.copy, x, out=out)
        return [ours, partial(np.copyto, out, x)] if isinstance(x, np.ndarray) else [ours]

    def fastest_copy(self, x: AnyArray) -> Call:
        """It stands for the device's bandwidth."""
        seconds = self.compare({copy: copy for copy in self.copies(x)})
        return min(seconds, key=seconds.__getitem__)

    def recorded(self, call: Call, repeats: int) -> Call:
        """A call that replays a graph of so many calls, which leaves out what they cost the host."""
        with nk.capture(self.device) as graph:
            for _ in range(repeats):
                call()
        return graph.replay

    def seconds(self, call: Call, repeats: int) -> float:
        """The time of one call in a batch of `repeats`."""
        nk.synchronize(self.device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        nk.synchronize(self.device)
        return (time.perf_counter() - start) / repeats

    def compare(self, calls: dict[Name, Call], graph_lengths: dict[Name, int] | None = None) -> dict[Name, float]:
        """Each call's median time. They take turns, so that a drifting clock or a busy neighbour slows all alike.

        A call that has a graph length is timed by replays of a graph of so many.
        """
        lengths = graph_lengths or {}
        calls = calls | {name: self.recorded(calls[name], length) for name, length in lengths.items()}
        repeats = {name: self.batch_size(call) for name, call in calls.items()}
        laps = [{name: self.seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(self.rounds)]
        return {name: statistics.median(lap[name] for lap in laps) / lengths.get(name, 1) for name in calls}

    def batch_size(self, call: Call) -> int:
        call()
        repeats = 1
        while (seconds := self.seconds(call, repeats)) * repeats < self.batch_seconds / 8:
            repeats *= 4
        return max(round(self.batch_seconds / seconds), 1)


def bytes_moved(call: Call) -> int:
    """The least that the ops in `call` must read and write."""
    with nk.profile() as profile:
        call()
    return sum(event.bytes for event in profile.events)
