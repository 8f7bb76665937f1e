"""What a target must provide, and how a device's name leads to it. Targets are imported on first use."""

import contextlib
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nkern import shelter
from nkern.dtypes import FLOAT64, DType
from nkern.errors import DeviceError, DTypeError
from nkern.products import Product, Weight
from nkern.scans import Sampling, Scan, Shift
from nkern.tasks import Launch, Operand, Task

if TYPE_CHECKING:
    from nkern.plan import Plan

TARGETS = {"cpu": "nkern.cpu.device", "cuda": "nkern.cuda.device", "webgpu": "nkern.wgsl.device"}
"""Each module has `count()`, `current()` and `open_device(index)`."""

FIRST_PROCESS = os.getpid()
"""The process that imported nkern. Any other is a forked child, which has lost its parent's threads."""


class Device(ABC):
    """One processor and its memory. There is a single instance for each, so devices compare by identity."""

    name: str
    index: int = 0
    has_float64: bool = True
    has_streams: bool = False
    fold_depth: int = 48
    """The most rows that one launch folds into one."""
    largest: int = 1 << 56
    """The most bytes of one array. This is the widest address space; more could reach an allocator truncated."""
    window: int | None = None
    """The most bytes of one array that a kernel can see at once, where there is a limit."""

    @abstractmethod
    def describe(self) -> str:
        """The hardware, for a person to read."""

    @abstractmethod
    def allocate(self, nbytes: int, stream: int = 0) -> tuple[object, int]:
        """New memory, as an object that keeps it alive and its address."""

    @abstractmethod
    def clear(self, address: int, nbytes: int) -> None:
        """Zero a new allocation."""

    @abstractmethod
    def upload(self, address: int, host: np.ndarray) -> None:
        """Fill an allocation from a contiguous array of bytes, after the work that is queued."""

    @abstractmethod
    def download(self, address: int, host: np.ndarray) -> None:
        """Wait for queued work, and fill a contiguous array of bytes."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for queued work."""

    @abstractmethod
    def prepare_map(self, task: Task) -> Launch:
        """The launch of a map task."""

    @abstractmethod
    def segments(self, task: Task) -> int:
        """How many pieces a row task's rows are cut into, if they take one launch a round; otherwise 1."""

    @abstractmethod
    def prepare_rows(self, task: Task) -> tuple[Launch, int]:
        """The launch of a row task, and how many parts it writes to each of the task's sums."""

    @abstractmethod
    def multiply(self, plan: "Plan", product: Product) -> None:
        """Add the steps of a product to `plan`."""

    @abstractmethod
    def decode(self, plan: "Plan", weight: Weight, y: Operand) -> None:
        """Add the steps that write a quantised matrix's weights to `y`, whose rows are contiguous and not float64."""

    @abstractmethod
    def shift(self, plan: "Plan", shift: Shift) -> None:
        """Add the steps of a token shift."""

    @abstractmethod
    def scan(self, plan: "Plan", scan: Scan) -> None:
        """Add the steps of a time mix."""

    @abstractmethod
    def sample(self, plan: "Plan", sampling: Sampling) -> None:
        """Add the steps that draw tokens."""

    def prepare_folds(self, tasks: list[Task]) -> list[Launch]:
        """The launches of folds that have one kernel, and may run in any order."""
        return [self.prepare_map(task) for task in tasks]

    def prefers_copy(self, task: Task, operand: Operand) -> bool:
        """Whether a row task goes faster by way of a contiguous copy of this operand."""
        return False

    def record(self, steps: list[tuple[Launch, list[int]]]) -> Callable[[int], None]:
        """A function of a stream that runs these launches on their addresses, which stay valid while it lives."""

        def replay(stream: int) -> None:
            for launch, addresses in steps:
                launch(addresses, stream)

        return replay

    def timed(self, run: Callable[[], None], stream: int) -> Callable[[], float]:
        """Call `run`, and return a function that waits for its work and gives the seconds that took the device."""
        self.synchronize()
        start = time.perf_counter()
        run()
        self.synchronize()
        seconds = time.perf_counter() - start
        return lambda: seconds

    def order(self, first: int, then: int) -> None:  # noqa: B027
        """Make later work on stream `then` wait for what is queued on stream `first`."""

    def retire(self, owner: object) -> None:  # noqa: B027
        """Keep `owner` alive until the work queued so far is done."""

    def check_dtype(self, dtype: DType, subject: str) -> None:
        if dtype == FLOAT64 and not self.has_float64:
            raise DTypeError(f"{subject} is float64, which {self.name} lacks; expected float32, float16 or bfloat16")

    def check_size(self, nbytes: int, subject: str) -> None:
        if nbytes > self.largest:
            raise MemoryError(f"{subject} takes {nbytes} bytes, expected at most {self.largest} on {self.name}")

    def __repr__(self) -> str:
        return self.name


_opened: dict[tuple[str, int], Device] = {}


def opened(target: str, index: int = 0) -> Device:
    """The device with this index, opened if this is its first use."""
    if (target, index) not in _opened:
        with shelter.loading():
            if (target, index) not in _opened:
                _opened[target, index] = shelter.imported(TARGETS[target]).open_device(index)
    return _opened[target, index]


def resolve(name: object) -> Device:
    """The device called `name`, which may also be a torch.device."""
    match = re.fullmatch(r"(cpu|cuda|webgpu)(?::(\d+))?", str(name))
    if not match or (match[1] != "cuda" and int(match[2] or 0)):
        raise DeviceError(f"device is {name!r}, expected 'cpu', 'cuda', 'cuda:N' or 'webgpu'")
    target = match[1]
    return opened(target, int(match[2]) if match[2] else shelter.imported(TARGETS[target]).current())


def devices() -> list[str]:
    """The names of the devices that work here, such as `["cpu", "cuda:0", "webgpu"]`.

    >>> nk.devices()[0]
    'cpu'
    """
    names = []
    for target, module in TARGETS.items():
        with contextlib.suppress(DeviceError):
            for index in range(shelter.imported(module).count()):
                with contextlib.suppress(DeviceError):  # One GPU may be too old, and the next not.
                    names.append(opened(target, index).name)
    return names


def synchronize(device: str | None = None) -> None:
    """Wait until `device` has finished its queued work; by default, every device that has been used.

    >>> nk.synchronize("cpu")
    """
    for each in list(_opened.values()) if device is None else [resolve(device)]:
        each.synchronize()
