"""Buffers, pooled by size. WebGPU has no pointers, so an address is a buffer's number above an offset into it."""

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

GRAIN = 4096
"""Every size is a multiple, so no buffer is empty, and a row's last quad and a table's last page are inside."""

_OFFSET_BITS = 40
_IDLE_BYTES = 256 << 20  # The pool may always keep this much.


def number_of(address: int) -> int:
    return address >> _OFFSET_BITS


@contextlib.contextmanager
def as_memory_error(nbytes: int) -> Iterator[None]:
    """wgpu reports a lack of memory as either of two errors of its own."""
    import wgpu

    try:
        yield
    except wgpu.GPUError as error:
        if not isinstance(error, wgpu.GPUOutOfMemoryError) and "memory" not in str(error).lower():
            raise
        raise MemoryError(f"webgpu is out of memory: {nbytes} bytes were asked for") from None


class Lease:
    """Holds a buffer out of the pool. Work is in order, so the next owner may queue its own straight away."""

    __slots__ = ("_idle", "_number")

    def __init__(self, idle: list[int], number: int) -> None:
        self._idle, self._number = idle, number

    def __del__(self) -> None:
        self._idle.append(self._number)  # No lock: the collector may run this in a thread that holds it.


class Pool:
    """`let_go` must drop every other reference to the buffers, and wait until the GPU has done with them."""

    def __init__(self, gpu: Any, let_go: Callable[[], None]) -> None:
        self.largest = min(gpu.limits["max-buffer-size"], 1 << (_OFFSET_BITS - 1)) // GRAIN * GRAIN
        self._gpu = gpu
        self._let_go = let_go
        self._lock = threading.RLock()
        self._buffers: dict[int, Any] = {}
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._spare_numbers: list[int] = []
        self._new_numbers = itertools.count(1)
        self._peak = 0
        self.nbytes = 0
        """The size of all the buffers, idle or not."""

    def allocate(self, nbytes: int) -> tuple[Lease, int]:
        if nbytes > self.largest:
            raise MemoryError(f"webgpu cannot hold {nbytes} bytes in one array, expected at most {self.largest}")
        # Eight sizes an octave waste at most an eighth, and let arrays that grow step by step share buffers.
        grain = max(1 << nbytes.bit_length() >> 4, GRAIN)
        size = min(nbytes + -nbytes % grain or grain, self.largest)
        with self._lock:
            idle = self._idle[size]
            number = idle.pop() if idle else self._grow(size)
        return Lease(idle, number), number << _OFFSET_BITS

    def locate(self, address: int) -> tuple[Any, int]:
        """The buffer that `address` lies in, and its offset there."""
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return self._buffers[number], offset

    def trim(self) -> None:
        """Give the idle buffers back to the driver."""
        with self._lock:
            for size, idle in self._idle.items():
                while idle:
                    number = idle.pop()
                    del self._buffers[number]
                    self._spare_numbers.append(number)
                    self.nbytes -= size
            self._let_go()

    def _grow(self, size: int) -> int:
        idle = sum(each * len(numbers) for each, numbers in self._idle.items())
        self._peak = max(self._peak, self.nbytes - idle + size)
        if idle > max(self._peak, _IDLE_BYTES):
            self.trim()
        try:
            buffer = self._create(size)
        except MemoryError:
            self.trim()
            buffer = self._create(size)
        number = self._spare_numbers.pop() if self._spare_numbers else next(self._new_numbers)
        self._buffers[number] = buffer
        self.nbytes += size
        return number

    def _create(self, size: int) -> Any:
        with as_memory_error(size):
            return self._gpu.create_buffer(size=size, usage="STORAGE|UNIFORM|COPY_SRC|COPY_DST")
