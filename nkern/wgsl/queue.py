"""Work on its way to the GPU. A submit costs several dispatches' worth of host time, so dispatches wait in a batch."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern import shelter
from nkern.wgsl import native
from nkern.wgsl.native import Dispatch

_BATCH_DISPATCHES = 64
_BATCH_BYTES = 1 << 30  # With this much to move, the GPU is better started than kept waiting.
_TRANSFER_BYTES = 64 << 20  # Each transfer passes through a staging buffer of its own size.
_WORD = 4  # Transfers start and end on one.


class Queue:
    """Everything here takes effect in the order of the calls, from whichever threads."""

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self.lock = threading.RLock()
        self._batch: list[Dispatch] = []
        self._nbytes = 0
        self._diversion: list[Dispatch] | None = None
        self._marker = gpu.create_buffer(size=_WORD, usage="COPY_SRC")

    def __len__(self) -> int:
        return len(self._batch)

    def add(self, dispatches: list[Dispatch]) -> None:
        with self.lock:
            if self._diversion is not None:
                self._diversion += dispatches
                return
            for dispatch in dispatches:
                self._batch.append(dispatch)
                self._nbytes += dispatch.nbytes
            if len(self._batch) >= _BATCH_DISPATCHES or self._nbytes >= _BATCH_BYTES:
                self.flush()

    def diverted(self, run: Callable[[], None]) -> list[Dispatch]:
        """The dispatches that `run` adds, which are left to the caller to submit."""
        with self.lock:
            self.flush()
            dispatches: list[Dispatch] = []
            self._diversion = dispatches
            try:
                run()
            finally:
                self._diversion = None
            return dispatches

    def flush(self) -> None:
        with self.lock:
            if self._batch:
                with shelter.uninterrupted():  # The batch is the work of calls that have already returned.
                    batch, self._batch, self._nbytes = self._batch, [], 0
                    self.submit(batch)

    def submit(self, dispatches: list[Dispatch], timestamp_writes: dict[str, Any] | None = None) -> None:
        """As one compute pass, ahead of the batch."""
        self._gpu.queue.submit([self._encoded(dispatches, timestamp_writes)])

    def repeater(self, dispatches: list[Dispatch]) -> Callable[[], None]:
        """A function that adds these dispatches.

        Encoding a long pass can take the host as long as running it takes the GPU, and an encoding serves only once.
        So the next is made while the GPU runs the last.
        """
        ready: list[Any] = []

        def repeat() -> None:
            with self.lock:
                if self._diversion is not None or len(dispatches) < _BATCH_DISPATCHES:
                    return self.add(dispatches)
                self.flush()
                self._gpu.queue.submit([ready.pop() if ready else self._encoded(dispatches)])
                ready.append(self._encoded(dispatches))

        return repeat

    def _encoded(self, dispatches: list[Dispatch], timestamp_writes: dict[str, Any] | None = None) -> Any:
        encoder = self._gpu.create_command_encoder()
        compute = encoder.begin_compute_pass(timestamp_writes=timestamp_writes)
        native.encode(compute, dispatches)
        compute.end()
        return encoder.finish()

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
