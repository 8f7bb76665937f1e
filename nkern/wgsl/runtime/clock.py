"""Times ops by the timestamps that the GPU writes at either end of their compute passes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.wgsl.runtime.adapter import refuse_forked
from nkern.wgsl.runtime.queue import Queue, Timestamps

_READINGS = 1024  # That may be outstanding. One more waits for them all.


class Clock:
    """One set of queries serves every reading: they are fetched together, when one is wanted or the set is full."""

    def __init__(self, gpu: Any, queue: Queue, tick_seconds: float) -> None:
        self._gpu, self._queue, self._tick_seconds = gpu, queue, tick_seconds
        self._queries = gpu.create_query_set(type="timestamp", count=2 * _READINGS)
        self._ticks = gpu.create_buffer(size=16 * _READINGS, usage="QUERY_RESOLVE|COPY_SRC")
        self._outstanding: list[list[float]] = []
        """An empty list for each reading, to put its seconds in."""

    def timed(self, run: Callable[[], None]) -> Callable[[], float]:
        with self._queue.lock:
            if len(self._outstanding) == _READINGS:
                self._fetch()
            if not (dispatches := self._queue.diverted(run)):
                return lambda: 0.0
            self._queue.submit(dispatches, Timestamps(self._queries, 2 * len(self._outstanding)))
            seconds: list[float] = []
            self._outstanding.append(seconds)

        def read() -> float:
            if not seconds:
                self._fetch()
            return seconds[0]

        return read

    def _fetch(self) -> None:
        refuse_forked()
        with self._queue.lock:
            if not self._outstanding:
                return
            ticks = np.empty(2 * len(self._outstanding), np.int64)
            encoder = self._gpu.create_command_encoder()
            encoder.resolve_query_set(self._queries, 0, ticks.size, self._ticks, 0)
            self._gpu.queue.submit([encoder.finish()])
            self._queue.read(self._ticks, 0, ticks.view(np.uint8))
            for seconds, elapsed in zip(self._outstanding, (ticks[1::2] - ticks[::2]).tolist()):
                seconds.append(max(elapsed, 0) * self._tick_seconds)
            self._outstanding = []
