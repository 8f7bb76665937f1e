"""Recorded launches as a CUDA graph, and the GPU's own clock."""

from collections.abc import Callable

from cuda.bindings import driver as cu

from nkern.cuda.driver import Context, beside_captures, check
from nkern.tasks import Launch


class Graph:
    def __init__(self, context: Context, steps: list[tuple[Launch, list[int]]]) -> None:
        self._context, self._steps = context, steps
        self._graph: object = None
        with beside_captures():
            self._graph = context.attempt(self._instantiate)

    def replay(self, stream: int) -> None:
        self._context.attempt(self._replay, stream)

    def _replay(self, stream: int) -> None:
        if check(cu.cuStreamIsCapturing(stream)):  # Another library is recording, and graphs do not nest.
            self._launch(stream)
        else:
            check(cu.cuGraphLaunch(self._graph, stream))

    def _launch(self, stream: int) -> None:
        for launch, addresses in self._steps:
            launch(addresses, stream)

    def _instantiate(self) -> object:
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self._launch(int(stream))
            finally:
                ended = cu.cuStreamEndCapture(stream)
            instance = cu.cuGraphInstantiate(check(ended), 0)
            cu.cuGraphDestroy(ended[1])
            return check(instance)
        finally:
            cu.cuStreamDestroy(stream)

    def __del__(self) -> None:
        if self._graph is not None:
            self._context.release("cuGraphExecDestroy", self._graph)


class Stopwatch:
    """The time between two events, on either side of some work."""

    def __init__(self, context: Context, run: Callable[[], None], stream: int) -> None:
        self._context = context
        self._events: list[object] = []
        self._events += [context.call(cu.cuEventCreate, 0) for _ in range(2)]
        context.call(cu.cuEventRecord, self._events[0], stream)
        run()
        context.call(cu.cuEventRecord, self._events[1], stream)

    def read(self) -> float:
        self._context.call(cu.cuEventSynchronize, self._events[1])
        return self._context.call(cu.cuEventElapsedTime, *self._events) / 1e3

    def __del__(self) -> None:
        for event in self._events:
            self._context.release("cuEventDestroy", event)
