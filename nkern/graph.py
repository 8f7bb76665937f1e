"""Recording ops once, to run them again at a fraction of the host's time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nkern import targets, watching
from nkern.arrays.libraries import Library
from nkern.errors import DeviceError
from nkern.watching import Call


class Graph:
    """What `capture` records. It keeps alive every array that its ops touch."""

    def __init__(self, device: targets.Device) -> None:
        self._device = device
        self._calls: list[Call] = []
        self._parts: list[Graph] = []
        """Graphs replayed into this one. While they live, their Sequences refuse slots beyond their states."""
        self._streamed: list[tuple[Library, Any]] = []
        """An array for each stream that the ops name. A replay is queued on the first one's, as an op would be."""
        self._replay: Callable[[int], None] | None = None

    def replay(self) -> None:
        """Run the ops in order, on the same memory. Like an op, it does not wait for a GPU."""
        if self._replay is None:
            raise RuntimeError("replay: the graph is not complete, expected its capture to end without an error")
        device = self._device
        stream, *others = [library.stream(array, device.index) for library, array in self._streamed] or [0]
        for other in others:
            device.order(other, stream)
        if watching.watchers():
            if recorder := watching.recorder():
                recorder.graph._parts.append(self)
            for call in self._calls:
                watching.hand_over(call, stream)
        else:
            self._replay(stream)
        for other in others:
            device.order(stream, other)

    def __repr__(self) -> str:
        return f"Graph({len(self._calls)} ops on {self._device})"

    def _complete(self) -> None:
        device, calls = self._device, self._calls
        given = [pair for call in calls for pair in zip(call.libraries, call.held) if pair[0] and device.has_streams]
        distinct = {(library, library.stream(array, device.index)): (library, array) for library, array in given}
        self._streamed = sorted(distinct.values(), key=lambda pair: not pair[0].has_current_stream)
        self._replay = device.record([(launch, call.addresses) for call in calls for launch in call.launches])


class _Recorder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.recorded_device: targets.Device | None = graph._device

    def take(self, call: Call, stream: int) -> None:
        if call.device is not self.recorded_device:
            raise DeviceError(
                f"{call.name}: its arrays are on {call.device}, expected {self.recorded_device} to record"
            )
        self.graph._calls.append(call)


@contextlib.contextmanager
def capture(device: str) -> Iterator[Graph]:
    """Check and record this thread's ops on `device`, without running them. Their results hold nothing until a replay.

    Refill an input with `nk.copy(new, out=x)`. Reading an array of that device to the host in the block is an error.

    >>> x = np.zeros(2, np.float32)
    >>> with nk.capture("cpu") as graph:
    ...     y = nk.mul(nk.add(x, 1), 2)
    >>> x[:] = 1, 2
    >>> graph.replay()
    >>> y
    array([4., 6.], dtype=float32)
    """
    if watching.recorder():
        raise RuntimeError("capture: this thread is already recording, expected one capture at a time")
    graph = Graph(targets.resolve(device))
    try:
        with watching.watched_by(_Recorder(graph)):
            yield graph
    except BaseException:
        graph._calls.clear()
        raise
    graph._complete()
