"""What the benchmarks share. All are of asv's `track_` kind: its own timer would wait for a GPU after every call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import nkern as nk
from benchmarks import compat
from nkern.bench.timer import Call, bytes_moved

from .timer import timer_of

DEVICES = ["cpu", "cuda", "webgpu"]
DTYPES = ["float32", "bfloat16"]

Method = TypeVar("Method", bound=Callable[..., float])


def unit(name: str) -> Callable[[Method], Method]:
    def label(method: Method) -> Method:
        method.unit = name  # type: ignore[attr-defined]
        return method

    return label


class Benchmark(ABC):
    """The first parameter is the device. What is slowest to set up comes next, as neighbouring cases share it."""

    params: tuple[list[Any], ...]
    param_names: tuple[str, ...]
    timeout = 600
    version = "1"
    """Raise it when a benchmark comes to measure something else. The dashboard then drops its older results."""
    slow_to_set_up = False

    def __init__(self, **pace: Any) -> None:
        """`pace` goes to the SuiteTimer."""
        self._pace = pace

    def setup(self, device: str, *parameters: Any) -> None:
        try:
            self.timer = timer_of(device, **self._pace)
        except nk.DeviceError as error:
            raise NotImplementedError(str(error)) from None  # To asv, this means "skip".
        with compat.skipping_what_is_lacking():
            self.prepare(*parameters)

    @abstractmethod
    def prepare(self, *parameters: Any) -> None:
        """Make the inputs, compile, and check the result."""


class Job(NamedTuple):
    """An op on its inputs, compiled and found to agree with the float64 reference."""

    call: Call
    """With `out`, where the op has it."""
    allocating: Call
    dtype: str
    nbytes: int = 0
    """The least that it must move, if that is not what a profile counts."""
    flops: int = 0


class Timed(Benchmark):
    job: Job

    @unit("seconds")
    def track_time(self, *parameters: object) -> float:
        return self.timer.wall_time(self.job.call)

    @unit("seconds")
    def processor_time(self, *parameters: object) -> float:
        """For the regression check, to which it shows a change that a busy machine hides from the clock."""
        if self.timer.device != "cpu" and not self.timer.is_software:
            raise NotImplementedError("a GPU's work takes none of the processor's time")
        return self.timer.processor_time(self.job.call)


class Weighed(Timed):
    """Large enough for its traffic and its memory to matter."""

    @unit("share")
    def track_share_of_a_copy(self, *parameters: object) -> float:
        return self.timer.share_of_a_copy(self.job.call, self.job.nbytes or bytes_moved(self.job.call), self.job.dtype)

    @unit("bytes")
    def track_peak_memory(self, *parameters: object) -> float:
        return self.timer.peak_bytes(self.job.allocating)


class Product(Weighed):
    """Its job's arithmetic matters too."""

    @unit("GFLOP/s")
    def track_flops(self, *parameters: object) -> float:
        return self.job.flops / self.timer.wall_time(self.job.call) / 1e9
