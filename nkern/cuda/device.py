"""Finds NVIDIA GPUs. This module loads without the CUDA packages, so that it can say what to install."""

import functools

from nkern.core import process
from nkern.core.device import Device
from nkern.cuda.runtime.packages import compiler, driver_module
from nkern.errors import DeviceError

_OLDEST_DRIVER = 12_040  # CUDA 12.4, which came with driver 550, can list a module's functions.


def count() -> int:
    """Only a list of the GPUs waits for the compiler's import: kernels from the cache run without it."""
    found = _attached()
    compiler()
    return found


def current() -> int:
    _attached()
    return driver_module().current_ordinal()


def index_of(address: int) -> int:
    """The GPU whose memory holds `address`."""
    _attached()
    return driver_module().ordinal_of(address)


def open_device(index: int) -> Device:
    if index >= _attached():
        raise DeviceError(f"device is 'cuda:{index}', expected an index below {_attached()}")
    return process.imported("nkern.cuda.runtime.gpu").Gpu(index)


@functools.cache
def _attached() -> int:
    driver = driver_module()
    try:
        found, (offered, bound) = driver.device_count(), driver.versions()
    except (RuntimeError, OSError) as error:
        reason = f" ({error})" if isinstance(error, DeviceError) else ""
        raise DeviceError(f"cuda needs an NVIDIA GPU: install its driver, and check with nvidia-smi{reason}") from error
    if offered < (needed := max(bound // 1000 * 1000, _OLDEST_DRIVER)):
        instead = ", or install nkern's cu12 extra in a new environment" if offered >= _OLDEST_DRIVER else ""
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {_spelled(offered)}, expected {_spelled(needed)} or later; "
            f"update it{instead}"
        )
    return found


def _spelled(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
