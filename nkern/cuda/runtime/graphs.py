"""Recorded launches as a CUDA graph."""

from cuda.bindings import driver as cu

from nkern.core.device import Launch, Words
from nkern.cuda.runtime.driver import Context, beside_captures, check


class Graph:
    def __init__(self, context: Context, steps: list[tuple[Launch, Words]]) -> None:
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
        for launch, words in self._steps:
            launch(words, stream)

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
