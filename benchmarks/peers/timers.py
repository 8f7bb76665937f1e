"""The timer for a comparison on each device. torch is imported only where it can run."""

import functools

import numpy as np

from benchmarks import compat
from nkern.bench.timer import Call, Timer


@functools.cache
def timer_for(device: str, beside_blas: bool = False) -> Timer:
    if device == "webgpu":
        from benchmarks.peers.webgpu_timer import WebGpuTimer

        return WebGpuTimer(device, compat.is_software(device))
    from benchmarks.peers.torch_timers import BlasTimer, CpuTimer, CudaTimer

    return (CudaTimer if device == "cuda" else BlasTimer if beside_blas else CpuTimer)(device)


@functools.cache
def fastest_copy(timer: Timer) -> tuple[Call, int]:
    """A copy too large for the caches, and the bytes that it reads and writes."""
    row = np.random.default_rng(0).standard_normal((1, 1024), np.float32)
    nbytes = timer.uncached_bytes * (2 if timer.device == "cuda" else 1)  # Less would be slowed by its start and end.
    x = timer.gather(row, np.zeros(nbytes // row.nbytes, np.int64))
    return timer.fastest_copy(x), 2 * nbytes


def copy_rate(device: str) -> float:
    """The bytes a second that a large copy reads and writes."""
    timer = timer_for(device)
    copy, copied = fastest_copy(timer)
    return copied / timer.compare({"copy": copy})["copy"]
