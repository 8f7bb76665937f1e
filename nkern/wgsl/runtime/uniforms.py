"""The dispatches' uniforms, side by side in one buffer, so that new sizes and scalars need no new bind group."""

from typing import Any

from nkern.wgsl.runtime.adapter import OFFSET_ALIGNMENT
from nkern.wgsl.runtime.memory import as_memory_error

_BYTES = 4 << 20


class Uniforms:
    """No place is written twice, so a recorded dispatch stays valid. A full buffer is left to its bind groups."""

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self.buffer: Any = None
        self._start = self._stop = _BYTES
        self._pending: list[bytes] = []
        """What lies between those two, and is not yet uploaded."""

    def make_room(self, nbytes: int) -> None:
        if self._stop + nbytes > _BYTES:
            self.upload()
            with as_memory_error(_BYTES):
                self.buffer = self._gpu.create_buffer(size=_BYTES, usage="UNIFORM|COPY_DST")
            self._start = self._stop = 0

    def add(self, contents: bytes) -> int:
        """Returns its offset in `buffer`."""
        offset, size = self._stop, len(contents) + -len(contents) % OFFSET_ALIGNMENT
        self._pending.append(contents.ljust(size))
        self._stop = offset + size
        return offset

    def upload(self) -> int:
        """Before a submit. Returns how many bytes that took."""
        if nbytes := self._stop - self._start:
            self._gpu.queue.write_buffer(self.buffer, self._start, b"".join(self._pending))
            self._start, self._pending = self._stop, []
        return nbytes
