"""Work on its way to the GPU. A submit costs several dispatches' worth of host time, so dispatches wait in a batch."""

import threading
from typing import Any, NamedTuple

import numpy as np

_BATCH_DISPATCHES = 64
_BATCH_BYTES = 1 << 30  # With this much to move, the GPU is better started than kept waiting.
_TRANSFER_BYTES = 64 << 20  # Each transfer passes through a staging buffer of its own size.
_WORD = 4  # Transfers start and end on one.


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]
    nbytes: int


class Queue:
    """Everything here takes effect in the order of the calls, from whichever threads."""

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self._lock = threading.RLock()
        self._batch: list[Dispatch] = []
        self._nbytes = 0
        self._marker = gpu.create_buffer(size=_WORD, usage="COPY_SRC")

    def __len__(self) -> int:
        return len(self._batch)

    def add(self, dispatches: list[Dispatch]) -> None:
        with self._lock:
            for dispatch in dispatches:
                self._batch.append(dispatch)
                self._nbytes += dispatch.nbytes
            if len(self._batch) >= _BATCH_DISPATCHES or self._nbytes >= _BATCH_BYTES:
                self.flush()

    def flush(self) -> None:
        """Submit the batch, as one compute pass."""
        with self._lock:
            if not self._batch:
                return
            batch, self._batch, self._nbytes = self._batch, [], 0
            encoder = self._gpu.create_command_encoder()
            compute, current = encoder.begin_compute_pass(), None
            for pipeline, bind_group, grid, _ in batch:
                if pipeline is not current:
                    compute.set_pipeline(current := pipeline)
                compute.set_bind_group(0, bind_group)
                compute.dispatch_workgroups(*grid)
            compute.end()
            self._gpu.queue.submit([encoder.finish()])

    def wait(self) -> None:
        self.read(self._marker, 0, np.empty(_WORD, np.uint8))

    def clear(self, buffer: Any) -> None:
        self.flush()
        encoder = self._gpu.create_command_encoder()
        encoder.clear_buffer(buffer)
        self._gpu.queue.submit([encoder.finish()])

    def write(self, buffer: Any, host: np.ndarray) -> None:
        """Fill the start of `buffer`, whose last owner's dispatches may still be in the batch."""
        self.flush()
        whole = host.size - host.size % _WORD
        for start in range(0, whole, _TRANSFER_BYTES):
            part = host[start : min(start + _TRANSFER_BYTES, whole)]
            self._gpu.queue.write_buffer(buffer, start, part)
            if part.size == _TRANSFER_BYTES:
                self.wait()
        if whole < host.size:
            self._gpu.queue.write_buffer(buffer, whole, host[whole:].tobytes().ljust(_WORD, b"\0"))

    def read(self, buffer: Any, offset: int, host: np.ndarray) -> None:
        self.flush()
        lead = offset % _WORD
        for start in range(0, host.size, _TRANSFER_BYTES):
            part = host[start : start + _TRANSFER_BYTES]
            size = lead + part.size + -(lead + part.size) % _WORD
            fetched = self._gpu.queue.read_buffer(buffer, offset + start - lead, size)
            part[:] = np.frombuffer(fetched, np.uint8, part.size, lead)
