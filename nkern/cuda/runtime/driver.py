"""Calls to NVIDIA's driver, with its errors as nkern's."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from nkern.core.process import FIRST_PROCESS
from nkern.errors import DeviceError

_VOLTA, _TURING = 70, 75
_NO_CONTEXT = cu.CUcontext(0)


def check(returned: tuple[Any, ...]) -> Any:
    """The value that a driver function returned after its status, if it succeeded."""
    status = returned[0]
    if not status:
        return returned[-1]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED and os.getpid() != FIRST_PROCESS:
        raise DeviceError("CUDA cannot be used in a process forked after its first use; start it with 'spawn'")
    raise DeviceError(f"the CUDA driver reports {status.name}")


def device_count() -> int:
    check(cu.cuInit(0))
    return check(cu.cuDeviceGetCount())


def versions() -> tuple[int, int]:
    """Of the CUDA that the driver offers, and of the one that cuda-bindings is for, as 12040 for 12.4."""
    return check(cu.cuDriverGetVersion()), cu.CUDA_VERSION


def current_ordinal() -> int:
    """The GPU that torch, CuPy or Numba has made current in this thread; otherwise the first."""
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


def ordinal_of(address: int) -> int:
    """The GPU whose memory holds `address`."""
    status, ordinal = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        raise DeviceError(f"address {address:#x} is not memory that CUDA knows")
    return ordinal


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Allow calls that are no part of a graph, which CUDA otherwise refuses while any is being recorded."""
    mode = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


class Context:
    """A GPU's primary context, which is the one that torch, CuPy, JAX and Numba use."""

    def __init__(self, ordinal: int) -> None:
        self.device = check(cu.cuDeviceGet(ordinal))
        self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        # The kernels count on Volta's scheduling of a warp's threads, and CUDA 13 compiles for nothing before Turing.
        if self.capability < (oldest := _VOLTA if cu.CUDA_VERSION < 13_000 else _TURING):
            way = "nkern's cu12 extra, in a new environment" if self.capability >= _VOLTA else "the webgpu device"
            raise DeviceError(
                f"cuda:{ordinal} has compute capability {self.capability / 10}, expected {oldest / 10} or later; "
                f"for this GPU use {way}"
            )
        self.handle = check(cu.cuDevicePrimaryCtxRetain(self.device))
        self._is_default = ordinal == 0
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")

    def attribute(self, name: str) -> int:
        return check(
            cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self.device)
        )

    def attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` with this context current, and leave the thread's GPU as it was."""
        if (current := cu.cuCtxGetCurrent()[1]) == self.handle:
            return function(*arguments)
        if self._is_default and current == _NO_CONTEXT:  # As in autograd's thread, where cuBLAS would warn of it.
            check(cu.cuCtxSetCurrent(self.handle))
            return function(*arguments)
        check(cu.cuCtxPushCurrent(self.handle))
        try:
            return function(*arguments)
        finally:
            cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`attempt` a driver function, and `check` it."""
        return check(self.attempt(function, *arguments))

    def is_alive(self, exiting: Callable[[], bool] = sys.is_finalizing) -> bool:
        """Whether a finaliser can use it. As Python exits, modules lose their globals; a forked child has no driver."""
        return not exiting() and not cu.cuCtxGetCurrent()[0]

    def release(self, destroy: str, *arguments: Any) -> None:
        """`attempt` a driver function by name, from a finaliser."""
        if self.is_alive():
            self.attempt(getattr(cu, destroy), *arguments)
