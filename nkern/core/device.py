"""What a target must provide."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np

from nkern.core import process
from nkern.core.dtypes import FLOAT64, DType
from nkern.errors import DTypeError

Words = list[Any]
"""What changes from call to call: an address for each argument and, counted from the end, a plan's values."""
Launch = Callable[[Words, int], None]
"""A prepared kernel. It takes a call's words and a CUDA stream (0 elsewhere)."""


class Device(ABC):
    """One processor and its memory. There is a single instance for each, so devices compare by identity."""

    package: str
    """Of its target, as "nkern.cpu"."""
    name: str
    index: int = 0
    is_software: bool = False
    """Whether it is a GPU that the CPU emulates."""
    has_float64: bool = True
    has_streams: bool = False
    has_tensor_cores: bool = False
    """Whether a matmul of 16-bit operands is much faster than one with an operand of float32."""
    reduce_depth: int = 48
    """The most rows that one launch reduces to one."""
    sums_folded_rows: bool = True
    """False where sums over such rows (see `Operand.folded`) go faster in a pass of their own."""
    largest: int = 1 << 56
    """The most bytes of one array. This is the widest address space; more could reach an allocator truncated."""
    max_binding_size: int | None = None
    """The most bytes of one array that a kernel can see at once, where there is a limit."""
    most_operands: int = 16
    """The most arrays of one fused kernel."""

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

    def launcher(self, family: str) -> ModuleType:
        """The module whose `prepare(plan, task)` adds the launches of this family's tasks to a plan."""
        return process.imported(f"{self.package}.launch.{family}")

    def record(self, steps: list[tuple[Launch, Words]]) -> Callable[[int], None]:
        """A function of a stream that runs these launches on their words, whose addresses stay valid while it lives."""

        def replay(stream: int) -> None:
            for launch, words in steps:
                launch(words, stream)

        return replay

    def compiling_together(self) -> AbstractContextManager[None] | None:
        """If this is faster: a block whose kernels are only planned, and are compiled side by side when it ends."""
        return None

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
