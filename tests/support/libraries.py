"""How the tests make and read each library's arrays, by that library's own means."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import nkern as nk
from tests.support.checking import BF16, F16, F32


class Library(NamedTuple):
    make: Callable
    """Takes NumPy values, and returns a new array."""
    read: Callable
    result: type
    dtypes: tuple = (F32, F16, BF16)


class Lender:
    """An array of a library that nkern has never heard of, with nothing but one protocol."""

    def __init__(self, array, *names):
        self.array, self._names = array, names

    def __getattr__(self, name):
        if name not in self._names:
            raise AttributeError(name)
        return getattr(self.array, name)


def _lent(library, *names, dtypes=(F32, F16)):
    def read(array):
        return library.read(array.array) if isinstance(array, Lender) else nk.to_numpy(array)

    return Library(lambda values: Lender(library.make(values), *names), read, nk.Array, dtypes)


def numpy(target):
    return Library(np.array, np.asarray, np.ndarray)


def own(target):
    return Library(lambda values: nk.asarray(values.copy(), device=target), nk.to_numpy, nk.Array)


def torch(target):
    torch = pytest.importorskip("torch")
    if target == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")

    def make(values):
        wide = values.astype(F32) if values.dtype == BF16 else values
        return torch.tensor(wide, dtype=getattr(torch, values.dtype.name), device=target)

    def read(tensor):
        return tensor.cpu().float().numpy().astype(str(tensor.dtype).removeprefix("torch."))

    return Library(make, read, torch.Tensor)


def jax(target):
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(target)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {target} back end")
    return Library(lambda values: jax.device_put(values.copy(), device), np.asarray, jax.Array)


def cupy(target):
    cupy = pytest.importorskip("cupy")
    has_bfloat16 = int(cupy.__version__.partition(".")[0]) >= 14
    return Library(cupy.asarray, cupy.asnumpy, cupy.ndarray, (F32, F16, BF16) if has_bfloat16 else (F32, F16))


def numba(target):
    cuda = pytest.importorskip("numba.cuda")
    kind = pytest.importorskip("numba.cuda.cudadrv.devicearray").DeviceNDArray
    return Library(cuda.to_device, kind.copy_to_host, kind, (F32, F16))


def dlpack(target):
    return _lent(torch(target), "__dlpack__", "__dlpack_device__", dtypes=(F32, F16, BF16))


def interface(target):
    if target == "cpu":
        return _lent(numpy(target), "__array_interface__")
    return _lent(cupy(target), "__cuda_array_interface__")


EVERYWHERE = (own, torch, jax, dlpack, interface)
LIBRARIES = {"cpu": (numpy, *EVERYWHERE), "cuda": (cupy, numba, *EVERYWHERE)}
