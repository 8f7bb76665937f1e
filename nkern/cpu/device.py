"""The CPU as a Device. Numba is imported by the first op, not by the first array."""

import ctypes
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np

from nkern import shelter
from nkern.plan import Plan
from nkern.products import Product, Weight
from nkern.scans import Sampling, Scan, Shift
from nkern.targets import Device
from nkern.tasks import Launch, Operand, Task

_ALIGNMENT = 64  # A cache line, and what JAX needs to adopt memory without a copy.


class Cpu(Device):
    name = "cpu"

    def describe(self) -> str:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        return f"{model[1] if model else platform.processor() or platform.machine()}, {os.cpu_count()} threads"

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

    def prepare_map(self, task: Task) -> Launch:
        return _module("launch").prepare_map(task)

    def prefers_copy(self, task: Task, operand: Operand) -> bool:
        return _module("launch").prefers_copy(task, operand)

    def segments(self, task: Task) -> int:
        return _module("launch").segments(task)

    def prepare_rows(self, task: Task) -> tuple[Launch, int]:
        return _module("launch").prepare_rows(task)

    def multiply(self, plan: Plan, product: Product) -> None:
        _module("product").multiply(plan, product)

    def decode(self, plan: Plan, weight: Weight, y: Operand) -> None:
        _module("product").decode(plan, weight, y)

    def shift(self, plan: Plan, shift: Shift) -> None:
        _module("scans").shift(plan, shift)

    def scan(self, plan: Plan, scan: Scan) -> None:
        _module("scans").scan(plan, scan)

    def sample(self, plan: Plan, sampling: Sampling) -> None:
        _module("scans").sample(plan, sampling)

    def record(self, steps: list[tuple[Launch, list[int]]]) -> Callable[[int], None]:
        return _module("launch").record(steps)


def _module(name: str) -> ModuleType:
    return shelter.imported(f"nkern.cpu.{name}")


def count() -> int:
    return 1


def current() -> int:
    return 0


def open_device(index: int) -> Device:
    return Cpu()
