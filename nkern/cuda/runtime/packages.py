"""Imports NVIDIA's packages, or says what to install."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Iterator
from types import ModuleType

from nkern.core import process
from nkern.errors import DeviceError

_INSTALL = "install nkern's cu12 or cu13 extra, as in `pip install '.[cu13]'`, to match the driver in nvidia-smi"


@functools.cache
def compiler() -> ModuleType:
    """`nkern.cuda.runtime.compiler`, with NVIDIA's libraries loaded."""
    with _loading_packages():
        module = process.imported("nkern.cuda.runtime.compiler")
        module.load_libraries()
    return module


@functools.cache
def driver_module() -> ModuleType:
    try:
        importlib.metadata.version("numba-cuda")
    except ImportError as error:
        raise DeviceError(f"cuda needs numba-cuda: {_INSTALL}") from error
    with _loading_packages():
        return process.imported("nkern.cuda.runtime.driver")


@contextlib.contextmanager
def _loading_packages() -> Iterator[None]:
    """Packages that do not suit one another fail with errors of any class."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DeviceError(f"cuda's packages do not load ({reason}): {_INSTALL}") from error
