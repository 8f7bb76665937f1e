"""Moving arrays between devices and libraries. Pickled arrays name this module."""

import contextlib
from typing import Any

import numpy as np

from nkern.arrays import adapters
from nkern.arrays.array import Array
from nkern.arrays.layout import Layout
from nkern.core import hooks, registry, strides
from nkern.core.device import Device
from nkern.core.dtypes import FLOAT32, FLOAT64, HELD, STORED, UINT8, DType, DTypeLike, as_dtype
from nkern.errors import ShapeError, kind_of


def asarray(obj: Any, *, dtype: DTypeLike = None, device: str | None = None) -> Array:
    """`obj` as an Array: on the same memory if the dtype and device allow, and otherwise converted or moved.

    `obj` is any accepted array, or nested lists of numbers. Python floats become float32.

    >>> nk.asarray([[1, 2], [3, 4]], dtype="float16")
    Array([[1., 2.],
           [3., 4.]], shape=(2, 2), dtype=float16, device='cpu')
    """
    wanted = None if dtype is None else as_dtype(dtype, "asarray: dtype")
    array = adapters.share(_storable(obj, wanted), "asarray: obj")
    destination = array._layout.device if device is None else registry.resolve(device)
    wanted = array.dtype if wanted is None else wanted
    destination.check_dtype(wanted, "asarray: obj" if dtype is None else "asarray: dtype")
    destination.check_size(array.size * wanted.itemsize, "asarray: obj")
    return converted(array, wanted, destination)


def to_numpy(x: Any) -> np.ndarray:
    """Any accepted array as a NumPy array, once its device has computed it. Host memory is shared, not copied.

    >>> nk.to_numpy(nk.zeros(2))
    array([0., 0.], dtype=float32)
    """
    if hooks.HOOKS:
        hooks.refuse_reading(locate(x, "to_numpy: x"), "to_numpy: x")
    if type(x) is np.ndarray:
        return x
    array = adapters.share(x, "to_numpy: x")
    if array.device == "cpu":
        return array.__array__()
    array, host = _packed(array), np.empty(array.shape, array.dtype)
    if host.size:
        array._layout.device.download(array._address, host.reshape(-1).view(UINT8))
    return host


def device_of(x: Any) -> str:
    """The name of the device that holds `x`.

    >>> nk.device_of(np.zeros(3))
    'cpu'
    """
    return locate(x, "device_of: x").name


def locate(x: Any, subject: str) -> Device:
    return registry.opened("cpu") if isinstance(x, np.ndarray) else adapters.layout_of(x, subject).device


def converted(array: Array, dtype: DType, device: Device) -> Array:
    """`array` with this dtype on this device. The cast runs on the side that leaves fewer bytes to move."""
    if dtype.itemsize < array.dtype.itemsize or (array.dtype == FLOAT64 and not device.has_float64):
        is_upload = array.device == "cpu" != device.name and not hooks.is_recording(array._layout.device)
        with hooks.suspended() if is_upload else contextlib.nullcontext():
            array = _cast(array, dtype)
    if array._layout.device is not device:
        host = np.ascontiguousarray(to_numpy(array))
        array = Array._allocate(Layout.packed(device, array.dtype, array.shape))
        if array.size:
            device.upload(array._address, host.reshape(-1).view(UINT8))
    return _cast(array, dtype)


def _cast(array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else Array._ops.copy(array, dtype)


def _packed(array: Array) -> Array:
    return array if strides.is_packed(array._layout) else Array._ops.copy(array)


def from_lists(obj: Any, subject: str) -> np.ndarray:
    """Numbers or nested lists of them, as NumPy reads them."""
    try:
        return np.asarray(obj)
    except ValueError:
        raise ShapeError(f"{subject} is a ragged {type(obj).__name__}, expected entries of one shape") from None


def _storable(obj: Any, wanted: DType | None) -> Any:
    """`obj`, with lists, numbers and the NumPy dtypes that no kernel reads converted on the host."""
    if not adapters.is_array(obj):
        host = from_lists(obj, "asarray: obj")
        if host.dtype.kind not in "biuf" and host.dtype not in STORED:
            raise TypeError(f"asarray: obj is {kind_of(obj)} of {host.dtype}, expected an array or numbers")
        obj = host.astype(FLOAT32) if wanted is None and host.dtype == FLOAT64 and _is_untyped(obj) else host
    if isinstance(obj, np.ndarray) and obj.dtype not in HELD and obj.dtype.kind in "biuf":
        native = obj.dtype.newbyteorder("=")
        return obj.astype(native if wanted is None or native in STORED else wanted)
    return obj


def _is_untyped(obj: Any) -> bool:
    """Whether `obj` is Python's own numbers, rather than data that somebody chose a dtype for."""
    if isinstance(obj, list | tuple):
        return not obj or isinstance(obj[0], float) or _is_untyped(obj[0])
    return isinstance(obj, int | float) and not isinstance(obj, np.generic)
