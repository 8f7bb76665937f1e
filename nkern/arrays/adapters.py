"""Finds the adapter for an array, and borrows through DLPack or an array interface where there is none."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.arrays import dlpack, libraries
from nkern.arrays.array import Array
from nkern.arrays.layout import Layout
from nkern.arrays.libraries import Description, Library
from nkern.core import process, strides
from nkern.core.device import Device
from nkern.core.dtypes import BFLOAT16, HELD, as_dtype, element_type
from nkern.errors import kind_of

AnyArray = Any
"""A NumPy, torch, CuPy, JAX or Numba array, an nkern.Array, or anything with DLPack or an array interface."""

LIBRARIES: dict[type, Library] = {}
PROBES: dict[type, Callable[[Any], tuple[Description, int]]] = {}
"""Both by exact type, filled in as types are met."""

_KNOWN: tuple[tuple[str, str, Callable[[], Library]], ...] = (
    ("nkern", "Array", libraries.Own),
    ("numpy", "ndarray", libraries.NumPy),
    ("torch", "Tensor", lambda: process.imported("nkern.arrays.tensors").Torch()),
    ("cupy", "ndarray", libraries.CuPy),
    ("numba.cuda.cudadrv.devicearray", "DeviceNDArray", libraries.Numba),
)
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")


class _Borrow:
    """Another library's memory, which it may reuse as soon as we let go, not knowing of our queued work."""

    def __init__(self, owner: object, device: Device, stream: int = 0) -> None:
        self._owner, self._device, self._stream = owner, device, stream
        device.order(stream, 0)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # As Python exits, modules lose their globals.
            self._device.order(0, self._stream)
            self._device.retire(self._owner)


def is_array(value: Any) -> bool:
    if isinstance(value, np.generic | type):
        return False
    return _find_library(value) is not None or any(hasattr(value, name) for name in _PROTOCOLS)


def is_tensor(array: Any) -> bool:
    return _is_instance(array, "torch", "Tensor")


def is_traced(array: Any) -> bool:
    """Whether torch has put this in the place of a tensor, to see what a function does with it."""
    if not is_tensor(array):
        return False
    from nkern.arrays import torch_compat

    return isinstance(array, torch_compat.STAND_INS)


def is_dynamo_tracing() -> bool:
    return "torch.compiler" in sys.modules and getattr(sys.modules["torch.compiler"], "is_dynamo_compiling", bool)()


def is_jax_tracer(array: Any) -> bool:
    return _is_instance(array, "jax.core", "Tracer")


def is_tracked(array: Any) -> bool:
    """Whether autograd is recording what is done with it."""
    return is_tensor(array) and array.requires_grad and sys.modules["torch"].is_grad_enabled()


def autocast(*arrays: Any) -> tuple[Any, ...]:
    """The operands of a matmul, cast as torch's own would be if autocast is on."""
    if not (is_tensor(arrays[0]) and (torch := sys.modules["torch"]).is_autocast_enabled(arrays[0].device.type)):
        return arrays
    dtype = torch.get_autocast_dtype(arrays[0].device.type)
    return tuple(x.to(dtype) if is_tensor(x) and x.is_floating_point() and x.itemsize < 8 else x for x in arrays)


def is_watched(array: Any) -> bool:
    """Whether autograd or a compiler of torch's needs an op on it to have only tensors."""
    return is_tensor(array) and (sys.modules["torch"].compiler.is_compiling() or is_tracked(array) or is_traced(array))


def is_recomputing() -> bool:
    """Whether torch is running a forward pass inside a backward one, as activation checkpointing does."""
    if sys.modules["torch"].compiler.is_compiling():
        return False
    from nkern.arrays import torch_compat

    return torch_compat.is_in_backward()


def detached(array: Any) -> Any:
    """`array` as a constant, for torch's autograd and for JAX's."""
    if is_jax_tracer(array):
        return sys.modules["jax"].lax.stop_gradient(array)
    return array.detach() if is_tracked(array) else array


def admit(array: Any, subject: str) -> Any:
    """`array` itself if it has an adapter, and otherwise an Array on the same memory."""
    if _is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError(f"{subject} is a masked array, expected a plain one; see its .filled()")
    if is_jax_tracer(array):
        raise TypeError(f"{subject} is a JAX tracer, expected an array with memory; make this call outside jax.jit")
    if is_traced(array):
        raise TypeError(f"{subject} is a tensor that torch is tracing, expected one with memory")
    if not is_array(array):
        raise TypeError(f"{subject} is {kind_of(array)}, expected an array; nkern.asarray makes one")
    if _find_library(array):
        return array
    if hasattr(array, "__dlpack__"):
        layout, address, owner, writable = dlpack.borrow(array, subject)
        writable = writable and not _is_instance(array, "jax", "Array")
        return Array._over(layout, address, _Borrow(owner, layout.device), writable)
    if hasattr(array, "__cuda_array_interface__"):
        return _borrow_cuda(array, subject)
    host = np.asarray(array)
    return Array._over(library_of(host).layout(host, subject), host.ctypes.data, host, host.flags.writeable)


def library_of(admitted: Any) -> Library:
    library = _find_library(admitted)
    assert library is not None
    return library


def layout_of(array: Any, subject: str) -> Layout:
    """The layout of any accepted array."""
    array = admit(array, subject)
    return library_of(array).layout(array, subject)


def share(array: Any, subject: str) -> Array:
    """An Array on the same memory as any accepted array."""
    array = admit(array, subject)
    library = library_of(array)
    array = library.detached(array, subject)
    layout = library.layout(array, subject)
    as_dtype(layout.dtype, subject, HELD)
    if isinstance(array, Array):
        return array
    device = layout.device
    owner = _Borrow(array, device, library.stream(array, device.index)) if device.has_streams else array
    return Array._over(layout, library.address(array), owner, library.writable(array), library.borrowed(array))


def hand_back(result: Any, first: Any) -> Any:
    """A new result, in the library of the call's first array."""
    if isinstance(result, Array) and _is_instance(first, "jax", "Array"):
        return sys.modules["jax"].dlpack.from_dlpack(result)
    return result


def _borrow_cuda(array: Any, subject: str) -> Array:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{subject} is a masked array, expected a plain one")
    dtype = BFLOAT16 if interface["typestr"] == BFLOAT16.str else element_type(interface["typestr"], subject)
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    device = libraries.gpu_at(address)
    layout = Layout(device, dtype, shape, tuple(interface.get("strides") or strides.packed(shape, dtype.itemsize)))
    return Array._over(layout, address, _Borrow(array, device, interface.get("stream") or 0), not read_only)


def _find_library(array: Any) -> Library | None:
    kind = type(array)
    if kind not in LIBRARIES and not _is_instance(array, "numpy.ma", "MaskedArray") and not is_traced(array):
        for module, name, adapter in _KNOWN:
            if _is_instance(array, module, name):
                library = _instance(adapter)
                # In one step for other threads, which take either entry to mean that both are there.
                LIBRARIES[kind], PROBES[kind] = library, library.probe
    return LIBRARIES.get(kind)


@functools.cache
def _instance(adapter: Callable[[], Library]) -> Library:
    return adapter()


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class whose module may never have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
