"""Finds NVIDIA GPUs. This module loads without the CUDA packages, so that it can say what to install."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Iterator
from types import ModuleType

from nkern import shelter
from nkern.errors import DeviceError
from nkern.targets import Device

_INSTALL = "install nkern's cu12 or cu13 extra, as in `pip install '.[cu13]'`, to match the driver in nvidia-smi"
_OLDEST_DRIVER = 12_040  # CUDA 12.4, which came with driver 550, can list a module's functions.


def count() -> int:
    """Only a list of the GPUs waits for the compiler's import: kernels from the cache run without it."""
    found = _attached()
    compiler()
    return found


def current() -> int:
    _attached()
    return _driver().current_ordinal()


def open_device(index: int) -> Device:
    if index >= _attached():
        raise DeviceError(f"device is 'cuda:{index}', expected an index below {_attached()}")
    return shelter.imported("nkern.cuda.gpu").Gpu(index)


@functools.cache
def compiler() -> ModuleType:
    """`nkern.cuda.compiler`, with NVIDIA's libraries loaded."""
    with _loading_packages():
        module = shelter.imported("nkern.cuda.compiler")
        module.load_libraries()
    return module


@functools.cache
def _driver() -> ModuleType:
    try:
        importlib.metadata.version("numba-cuda")
    except ImportError as error:
        raise DeviceError(f"cuda needs numba-cuda: {_INSTALL}") from error
    with _loading_packages():
        return shelter.imported("nkern.cuda.driver")


@functools.cache
def _attached() -> int:
    driver = _driver()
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


@contextlib.contextmanager
def _loading_packages() -> Iterator[None]:
    """Packages that do not suit one another fail with errors of any class."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DeviceError(f"cuda's packages do not load ({reason}): {_INSTALL}") from error


def _spelled(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
