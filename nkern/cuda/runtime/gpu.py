"""An NVIDIA GPU as a Device: its memory, and the order of work among its streams."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from nkern.core.device import Launch, Words
from nkern.cuda.runtime import allocation
from nkern.cuda.runtime.clock import Stopwatch
from nkern.cuda.runtime.driver import Context, beside_captures, check
from nkern.cuda.runtime.graphs import Graph
from nkern.cuda.runtime.kernel import CudaDevice
from nkern.cuda.runtime.loader import DriverLoader

_KEPT_SHARE = 8  # The pool keeps up to an eighth of the GPU's memory when idle; other libraries need the rest.
_LEGACY = 1  # The default stream's other name.


class Gpu(CudaDevice):
    has_streams = True

    def __init__(self, index: int) -> None:
        self.name, self.index = f"cuda:{index}", index
        with beside_captures():
            self._context = Context(index)
            self._bytes = check(cu.cuDeviceTotalMem(self._context.device))
            self._pool = allocation.open_pool(self._context, index, self._bytes // _KEPT_SHARE)
        self.loader = DriverLoader(self._context)
        self._retired: collections.deque[tuple[Any, object]] = collections.deque()

    def describe(self) -> str:
        model = check(cu.cuDeviceGetName(256, self._context.device)).partition(b"\0")[0].decode()
        return f"{model}, {self._bytes / 2**30:.0f} GiB, compute capability {self._context.capability / 10}"

    def allocate(self, nbytes: int, stream: int = 0) -> tuple[object, int]:
        try:
            if nbytes > self._bytes:
                raise MemoryError
            return allocation.allocate(self._context, self._pool, max(nbytes, 1), stream)
        except MemoryError:
            raise MemoryError(f"{self.name} has no room for {nbytes} bytes") from None

    def clear(self, address: int, nbytes: int) -> None:
        self._context.call(cu.cuMemsetD8Async, address, 0, nbytes, 0)

    def upload(self, address: int, host: np.ndarray) -> None:
        self._context.call(cu.cuMemcpyHtoD, address, host.ctypes.data, host.nbytes)

    def download(self, address: int, host: np.ndarray) -> None:
        self._context.call(cu.cuMemcpyDtoH, host.ctypes.data, address, host.nbytes)
        self._context.attempt(self._release_finished)

    def synchronize(self) -> None:
        self._context.call(cu.cuCtxSynchronize)
        self._context.attempt(self._release_finished)

    def record(self, steps: list[tuple[Launch, Words]]) -> Callable[[int], None]:
        return Graph(self._context, steps).replay

    def timed(self, run: Callable[[], None], stream: int) -> Callable[[], float]:
        return Stopwatch(self._context, run, stream).read

    def order(self, first: int, then: int) -> None:
        if first != then and max(first, then) > _LEGACY:
            self._context.attempt(_order, first, then)

    def retire(self, owner: object) -> None:
        self._context.attempt(self._retire, owner)

    def _retire(self, owner: object) -> None:
        # While a blocking stream is being recorded, an event on the default one would spoil its graph.
        self._retired.append((None if cu.cuStreamIsCapturing(0)[0] else _mark(0), owner))
        self._release_finished()

    def _release_finished(self) -> None:
        with beside_captures():
            # Each entry is taken out while it is looked at, so threads and finalisers need no lock.
            for _ in range(len(self._retired)):
                try:
                    event, owner = self._retired.popleft()
                except IndexError:
                    return
                if event is None:
                    continue
                if cu.cuEventQuery(event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                    self._retired.appendleft((event, owner))
                    return
                cu.cuEventDestroy(event)


def _mark(stream: int) -> Any:
    """An event that follows the work queued on `stream`."""
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    check(cu.cuEventRecord(event, stream))
    return event


def _order(first: int, then: int) -> None:
    # A graph cannot depend on work outside it: its replay is ordered by the stream that it is replayed on.
    if cu.cuStreamIsCapturing(first) == cu.cuStreamIsCapturing(then):
        event = _mark(first)
        check(cu.cuStreamWaitEvent(then, event, 0))
        check(cu.cuEventDestroy(event))
