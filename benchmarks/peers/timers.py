"""The timer for a comparison on each device. torch is imported only where it can run."""

import functools

from benchmarks import compat
from nkern.bench.timer import Timer


@functools.cache
def timer_for(device: str, beside_blas: bool = False) -> Timer:
    if device == "webgpu":
        from benchmarks.peers.webgpu_timer import WebGpuTimer

        return WebGpuTimer(device, compat.is_software(device))
    from benchmarks.peers.torch_timers import BlasTimer, CpuTimer, CudaTimer

    return (CudaTimer if device == "cuda" else BlasTimer if beside_blas else CpuTimer)(device)
