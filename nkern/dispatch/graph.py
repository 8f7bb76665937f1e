"""Recording ops once, to run them again at a fraction of the host's time."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nkern.arrays.array import Borrowed
from nkern.arrays.libraries import Library
from nkern.core import hooks, registry
from nkern.core.device import Device
from nkern.core.hooks import Call
from nkern.errors import DeviceError

_RECORDER: contextvars.ContextVar["_Recorder | None"] = contextvars.ContextVar("nkern_recorder", default=None)


class Graph:
    """What `capture` records. It keeps alive every array that its ops touch."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._calls: list[Call] = []
        self._parts: list[Graph] = []
        """Graphs replayed into this one. While they live, their Sequences refuse slots beyond their states."""
        self._streamed: list[tuple[Library, Any]] = []
        """An array for each stream that the ops name. A replay is queued on the first one's, as an op would be."""
        self._borrowed: dict[int, tuple[Borrowed, str]] = {}
        """By the id of each array whose memory may move, with the subject of the error if it has."""
        self._overwritten: dict[int, Borrowed] = {}
        self._filled: dict[int, Borrowed] = {}
        """Those that a replay writes. The second are new results, in which the first replay overwrites nothing."""
        self._replayed = threading.Event()
        self._replay: Callable[[int], None] | None = None

    def replay(self) -> None:
        """Run the ops in order, on the same memory. Like an op, it does not wait for a GPU."""
        if self._replay is None:
            raise RuntimeError("replay: the graph is not complete, expected its capture to end without an error")
        for borrowed, subject in self._borrowed.values():
            borrowed.check(subject)
        device, recorder = self._device, hooks.HOOKS and hooks.recorder()
        if recorder:
            recorder.graph._parts.append(self)
        else:
            self._note_replay()
        stream, *others = [library.stream(array, device.index) for library, array in self._streamed] or [0]
        for other in others:
            device.order(other, stream)
        if hooks.HOOKS and hooks.active():
            for call in self._calls:
                hooks.hand_over(call, stream)
        else:
            self._replay(stream)
        for other in others:
            device.order(stream, other)

    def __repr__(self) -> str:
        return f"Graph({len(self._calls)} ops on {self._device})"

    def _note_replay(self) -> None:
        for borrowed in self._overwritten.values():
            borrowed.note_write()
        if not self._replayed.is_set():
            self._overwritten |= self._filled
            self._replayed.set()
        for part in self._parts:
            part._note_replay()

    def _add(self, call: Call) -> None:
        self._calls.append(call)
        for arg, (library, array) in enumerate(zip(call.libraries, call.held)):
            if library and array is not None and (borrowed := library.borrowed(array)):
                if id(array) in self._borrowed:
                    self._borrowed[id(array)][0].check(f"{call.name}: an array that was recorded earlier")
                self._borrowed[id(array)] = borrowed, f"replay: an array of {call.name}"
                if arg in call.written:
                    (self._overwritten if arg < call.given else self._filled)[id(array)] = borrowed

    def _complete(self) -> None:
        device, calls = self._device, self._calls
        given = [pair for call in calls for pair in zip(call.libraries[: call.given], call.held)]
        given = [pair for pair in given if pair[0] and device.has_streams]
        distinct = {(library, library.stream(array, device.index)): (library, array) for library, array in given}
        self._streamed = sorted(distinct.values(), key=lambda pair: not pair[0].has_current_stream)
        self._replay = device.record([(launch, call.words) for call in calls for launch in call.launches])


class _Recorder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.recorded_device: Device | None = graph._device
        self._task = _current_task()

    def is_active(self) -> bool:
        """Other tasks run in this thread while the block awaits. Those that it started have its context too."""
        return _RECORDER.get() is self and (self._task is None or self._task is _current_task())

    def take(self, call: Call, stream: int) -> None:
        if call.device is not self.recorded_device:
            raise DeviceError(
                f"{call.name}: its arrays are on {call.device}, expected {self.recorded_device} to record"
            )
        self.graph._add(call)


class _Rehearsal(_Recorder):
    def take(self, call: Call, stream: int) -> None:
        """It is dropped."""


def compile_together(device: str, calls: Callable[[], object]) -> None:
    """Compile the kernels of the ops in `calls` side by side, where a device can. None of them runs."""
    graph = Graph(registry.resolve(device))
    if gathering := graph._device.compiling_together():
        with gathering, _recording(_Rehearsal(graph)):
            calls()


@contextlib.contextmanager
def _recording(recorder: _Recorder) -> Iterator[None]:
    _RECORDER.set(recorder)
    try:
        with hooks.installed(recorder):
            yield
    finally:
        _RECORDER.set(None)


def _current_task() -> object:
    try:
        return sys.modules["asyncio"].current_task()
    except (KeyError, RuntimeError):
        return None


@contextlib.contextmanager
def capture(device: str) -> Iterator[Graph]:
    """Check and record the block's ops on `device`, without running them. Their results hold nothing until a replay.

    Refill an input with `nk.copy(new, out=x)`. Reading an array of that device to the host in the block is an error.

    >>> x = np.zeros(2, np.float32)
    >>> with nk.capture("cpu") as graph:
    ...     y = nk.mul(nk.add(x, 1), 2)
    >>> x[:] = 1, 2
    >>> graph.replay()
    >>> y
    array([4., 6.], dtype=float32)
    """
    if hooks.recorder():
        raise RuntimeError("capture: this thread is already recording, expected one capture at a time")
    graph = Graph(registry.resolve(device))
    try:
        with _recording(_Recorder(graph)):
            yield graph
    except BaseException:
        graph._calls.clear()
        raise
    graph._complete()
