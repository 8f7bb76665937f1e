"""Finds NVIDIA GPUs. This module loads without the CUDA packages, so that it can say what to install."""

import functools
import importlib.metadata

from nkern.errors import DeviceError
from nkern.targets import Device

_INSTALL = "install nkern's cu12 or cu13 extra, as in `pip install '.[cu13]'`, to match the driver in nvidia-smi"


@functools.cache
def count() -> int:
    try:
        importlib.metadata.version("numba-cuda")
        from nkern.cuda import driver
    except ImportError as error:
        raise DeviceError(f"cuda needs numba-cuda: {_INSTALL}") from error
    try:
        return driver.device_count()
    except (RuntimeError, OSError) as error:
        reason = f" ({error})" if isinstance(error, DeviceError) else ""
        raise DeviceError(f"cuda needs an NVIDIA GPU: install its driver, and check with nvidia-smi{reason}") from error


def current() -> int:
    count()
    from nkern.cuda import driver

    return driver.current_ordinal()


def open_device(index: int) -> Device:
    if index >= count():
        raise DeviceError(f"device is 'cuda:{index}', expected an index below {count()}")
    from nkern.cuda.gpu import Gpu

    return Gpu(index)
