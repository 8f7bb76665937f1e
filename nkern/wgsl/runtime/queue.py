"""Work on its way to the GPU. A submit costs several dispatches' worth of host time, so dispatches wait in a batch."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nkern.core import process
from nkern.wgsl.runtime import compat
from nkern.wgsl.runtime.compat import Dispatch
from nkern.wgsl.runtime.uniforms import Uniforms

_BATCH_DISPATCHES = 64
_TRANSFER_BYTES = 64 << 20  # Each transfer passes through a staging buffer of its own size.
_WORD = 4  # Transfers start and end on one.

# The driver holds staging buffers and commands until the GPU has done with them, and the host could run far ahead.
_MOST_HELD = _TRANSFER_BYTES
_CALL_BYTES, _DISPATCH_BYTES = 64 << 10, 1 << 10  # A generous guess at what a write or a submit holds, and a dispatch.


class Timestamps(NamedTuple):
    """Where the GPU writes the start of some dispatches, and in the next query their end."""

    query_set: Any
    first: int

    def writes(self, starts: bool, ends: bool) -> dict[str, Any] | None:
        """For a pass that has the first of the dispatches, the last, both or neither."""
        places = {"beginning_of_pass_write_index": self.first} if starts else {}
        places |= {"end_of_pass_write_index": self.first + 1} if ends else {}
        return {"query_set": self.query_set, **places} if places else None


class Queue:
    """Everything here takes effect in the order of the calls, from whichever threads."""

    def __init__(self, gpu: Any, most_work: int) -> None:
        self._gpu, self._most_work = gpu, most_work
        self.lock = threading.RLock()
        self.uniforms = Uniforms(gpu)
        self._batch: list[Dispatch] = []
        self._work = 0
        self._held = 0
        """Bytes that the driver may have taken since the last wait."""
        self._diversion: list[Dispatch] | None = None
        self._marker = gpu.create_buffer(size=_WORD, usage="COPY_SRC")

    def __len__(self) -> int:
        return len(self._batch)

    def add(self, dispatch: Dispatch) -> None:
        """The caller holds the lock."""
        if self._diversion is not None:
            self._diversion.append(dispatch)
            return
        # A GPU idles for some 30 us between submits, so each is as full as it may be.
        if self._work + dispatch.work > self._most_work:
            self.flush()
            self._keep_pace()
        self._batch.append(dispatch)
        self._work += dispatch.work
        if len(self._batch) >= _BATCH_DISPATCHES or self._work >= self._most_work:
            self.flush()
            self._keep_pace()

    def diverted(self, run: Callable[[], None]) -> list[Dispatch]:
        """The dispatches that `run` adds, which are left to the caller to submit."""
        with self.lock:
            self.flush()
            self._keep_pace()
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
                with process.defer_sigint():  # The batch is the work of calls that have already returned.
                    batch, self._batch, self._work = self._batch, [], 0
                    self.submit(batch)

    def submit(self, dispatches: list[Dispatch], timestamps: Timestamps | None = None) -> None:
        """Ahead of the batch, as one compute pass unless they would keep the GPU too long."""
        groups = list(_submits(dispatches, self._most_work))
        for group in groups:
            writes = timestamps.writes(group is groups[0], group is groups[-1]) if timestamps else None
            self._send(self._encoded(group, writes), len(group))

    def repeater(self, dispatches: list[Dispatch]) -> Callable[[], None]:
        """A function that adds these dispatches.

        Encoding a long pass can take the host as long as running it takes the GPU, and an encoding serves only once.
        So the next is made while the GPU runs the last.
        """
        groups = list(_submits(dispatches, self._most_work))
        ready: list[list[Any]] = []

        def repeat() -> None:
            with self.lock:
                if self._diversion is not None or len(dispatches) < _BATCH_DISPATCHES:
                    for dispatch in dispatches:
                        self.add(dispatch)
                    return
                self.flush()
                for commands, group in zip(ready.pop() if ready else map(self._encoded, groups), groups):
                    self._send(commands, len(group))
                ready.append([self._encoded(group) for group in groups])
                self._keep_pace()

        return repeat

    def _encoded(self, dispatches: list[Dispatch], timestamp_writes: dict[str, Any] | None = None) -> Any:
        encoder = self._gpu.create_command_encoder()
        compute = encoder.begin_compute_pass(timestamp_writes=timestamp_writes)
        compat.encode(compute, dispatches)
        compute.end()
        return encoder.finish()

    def _send(self, commands: Any, dispatches: int = 0) -> None:
        self._held += _CALL_BYTES + dispatches * _DISPATCH_BYTES + (self.uniforms.upload() if dispatches else 0)
        self._gpu.queue.submit([commands])

    def _keep_pace(self) -> None:
        if self._held >= _MOST_HELD:
            self.wait()

    def wait(self) -> None:
        self.read(self._marker, 0, np.empty(_WORD, np.uint8))

    def clear(self, buffer: Any) -> None:
        self.flush()
        encoder = self._gpu.create_command_encoder()
        encoder.clear_buffer(buffer)
        self._send(encoder.finish())
        self._keep_pace()

    def write(self, buffer: Any, host: np.ndarray) -> None:
        """Fill the start of `buffer`, whose last owner's dispatches may still be in the batch."""
        self.flush()
        whole = host.size - host.size % _WORD
        for start in range(0, whole, _TRANSFER_BYTES):
            self._write_words(buffer, start, host[start : min(start + _TRANSFER_BYTES, whole)])
        if whole < host.size:
            self._write_words(buffer, whole, host[whole:].tobytes().ljust(_WORD, b"\0"))

    def _write_words(self, buffer: Any, offset: int, contents: bytes | np.ndarray) -> None:
        self._gpu.queue.write_buffer(buffer, offset, contents)
        self._held += _CALL_BYTES + len(contents)
        self._keep_pace()

    def read(self, buffer: Any, offset: int, host: np.ndarray) -> None:
        self.flush()
        lead = offset % _WORD
        for start in range(0, host.size, _TRANSFER_BYTES):
            part = host[start : start + _TRANSFER_BYTES]
            size = lead + part.size + -(lead + part.size) % _WORD
            self._held = 0
            fetched = self._gpu.queue.read_buffer(buffer, offset + start - lead, size)
            part[:] = np.frombuffer(fetched, np.uint8, part.size, lead)


def _submits(dispatches: list[Dispatch], most: int) -> Iterator[list[Dispatch]]:
    """The dispatches in order, in groups of at most so much work, or of one."""
    start = total = 0
    for place, dispatch in enumerate(dispatches):
        total += dispatch.work
        if total > most and place > start:
            yield dispatches[start:place]
            start, total = place, dispatch.work
    yield dispatches[start:]
