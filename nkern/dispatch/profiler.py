"""Timing each op by its device's clock."""

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nkern.core import display, hooks
from nkern.core.device import Device
from nkern.core.hooks import Call


@dataclass(frozen=True)
class Event:
    """One op."""

    name: str
    device: str
    seconds: float
    """On the device."""
    bytes: int
    """Of its inputs and results. Only the slots or rows that are named count, and twice if they are updated."""
    start: float
    """Seconds into the profile: when the op was called, or when the one before it would have ended if that is later."""


class Profile:
    """What `profile` gathers."""

    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self._pending: list[tuple[Event, Callable[[], float]]] = []
        self._events: list[Event] = []
        self._ends: defaultdict[str, float] = defaultdict(float)

    @property
    def events(self) -> list[Event]:
        """One for each op so far, in order. It waits for the devices."""
        pending, self._pending = self._pending, []
        for event, read in pending:
            event = replace(event, seconds=read(), start=max(event.start, self._ends[event.device]))
            self._ends[event.device] = event.start + event.seconds
            self._events.append(event)
        return list(self._events)

    def table(self) -> str:
        """A line for each op on each device, the longest in all first."""
        groups = defaultdict(list)
        for event in self.events:
            groups[event.name, event.device].append(event)
        times = {key: sum(event.seconds for event in events) for key, events in groups.items()}
        lines = [("op", "device", "calls", "time", "share", "GB/s")]
        for key in sorted(groups, key=times.__getitem__, reverse=True):
            seconds, nbytes = times[key], sum(event.bytes for event in groups[key])
            rates = (f"{seconds / sum(times.values()):.0%}", f"{nbytes / seconds / 1e9:.1f}") if seconds else ("", "")
            lines.append((*key, str(len(groups[key])), display.duration(seconds), *rates))
        return display.table(lines)

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace-event format, which Perfetto opens, with a track for each device."""
        events = self.events
        tracks = {device: {"pid": 0, "tid": number} for number, device in enumerate(self._ends)}
        names = [{"ph": "M", "name": "thread_name", "args": {"name": device}} | tracks[device] for device in tracks]
        spans = [
            {"ph": "X", "name": event.name, "ts": event.start * 1e6, "dur": event.seconds * 1e6}
            | {"args": {"bytes": event.bytes}, **tracks[event.device]}
            for event in events
        ]
        Path(path).write_text(json.dumps({"traceEvents": spans + names}), encoding="utf-8")


class _Stopwatch:
    recorded_device: Device | None = None

    def __init__(self) -> None:
        self.profile = Profile()

    def is_active(self) -> bool:
        return True

    def take(self, call: Call, stream: int) -> None:
        called = time.perf_counter()
        read = call.device.timed(lambda: call.run(stream), stream)
        for hook in hooks.active():
            if isinstance(hook, _Stopwatch):
                event = Event(call.name, call.device.name, 0.0, call.nbytes, called - hook.profile._origin)
                hook.profile._pending.append((event, read))


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time the ops that this thread runs in the block, those of a replayed graph among them.

    The result has `events`, `table()` and `save_chrome_trace(path)`.

    >>> with nk.profile() as prof:
    ...     y = nk.softmax(np.zeros((4, 8), np.float32))
    >>> [(event.name, event.device, event.bytes) for event in prof.events]
    [('softmax', 'cpu', 256)]
    """
    with hooks.installed(stopwatch := _Stopwatch()):
        yield stopwatch.profile
