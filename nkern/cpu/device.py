"""The CPU as a Device. Numba is imported by the first op, not by the first array."""

import ctypes
import platform
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from nkern.core import process
from nkern.core.device import Device, Launch, Words

_ALIGNMENT = 64  # A cache line, and what JAX needs to adopt memory without a copy.


class Cpu(Device):
    package, name = "nkern.cpu", "cpu"
    sums_folded_rows = False

    def describe(self) -> str:
        import numba

        from nkern.cpu.params.host import REGISTER_BYTES

        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = model[1] if model else platform.processor() or platform.machine()
        return f"{name}, {8 * REGISTER_BYTES}-bit vectors, {numba.config.NUMBA_NUM_THREADS} threads"

    def allocate(self, nbytes: int, stream: int = 0) -> tuple[object, int]:
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # Much faster than `.ctypes.data`.
        return memory, address + -address % _ALIGNMENT

    def clear(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def upload(self, address: int, host: np.ndarray) -> None:
        ctypes.memmove(address, host.ctypes.data, host.nbytes)

    def download(self, address: int, host: np.ndarray) -> None:
        ctypes.memmove(host.ctypes.data, address, host.nbytes)

    def synchronize(self) -> None:
        """Kernels finish before their call returns."""

    def compiling_together(self) -> AbstractContextManager[None]:
        return process.imported("nkern.cpu.runtime.ahead").gathering()

    def record(self, steps: list[tuple[Launch, Words]]) -> Callable[[int], None]:
        return process.imported("nkern.cpu.runtime.graph").record(steps)


def count() -> int:
    return 1


def current() -> int:
    return 0


def open_device(index: int) -> Device:
    return Cpu()
