"""One small adapter for each library whose arrays we read directly and allocate results from.

An adapter is made only once the caller has imported its library.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.arrays.array import Array, Borrowed
from nkern.arrays.layout import Layout
from nkern.core import registry, symbolic
from nkern.core.device import Device
from nkern.core.dtypes import element_type
from nkern.core.strides import Shape
from nkern.errors import DeviceError

Allocator = Callable[[Any, int], tuple[Any, int]]
"""Takes a request and the call's stream, and returns a new array and its address."""
Description = tuple[Any, ...]
"""An array's shape, its strides, its dtype, and whatever else a program depends on, in its library's own terms."""


class Library(ABC):
    has_current_stream = False
    """Whether the library keeps a current CUDA stream, which ops then launch on."""
    lends_scratch = False
    """Whether its allocator is safe for temporaries inside a CUDA graph."""
    counts_elements = False
    """Whether the strides in its descriptions are in elements, and not in bytes."""

    @abstractmethod
    def probe(self, array: Any) -> tuple[Description, int]:
        """The array's description and address. This runs on every call.

        A RuntimeError sends the call the slow way, which finds out what is amiss.
        """

    def address(self, array: Any) -> int:
        return self.probe(array)[1]

    @abstractmethod
    def layout(self, array: Any, subject: str) -> Layout:
        """The array's layout. If we cannot serve it, the error's message opens with `subject`."""

    @abstractmethod
    def allocator(self, layout: Layout) -> tuple[Allocator, Any]:
        """What makes contiguous arrays, and its request for this layout. Only the request holds sizes."""

    def stream(self, array: Any, index: int) -> int:
        """The stream on which the array is used on GPU `index`."""
        return 0

    def writable(self, array: Any) -> bool:
        return True

    def claim(self, array: Any) -> bool:
        """Note that the array is about to be written, and say whether it may be."""
        return self.writable(array)

    def borrowed(self, array: Any) -> Borrowed | None:
        """What to hold, if holding the array does not keep its memory in place."""
        return None

    def detached(self, array: Any, subject: str) -> Any:
        """The array as plain data."""
        return array


class Own(Library):
    def probe(self, array: Array) -> tuple[Description, int]:
        if array._borrowed:
            array._check()
        (device, dtype, shape, strides), address = array._layout, array._address
        return (shape, strides, dtype, device, address & 15), address

    def layout(self, array: Array, subject: str) -> Layout:
        array._check(subject)
        return array._layout

    def allocator(self, layout: Layout) -> tuple[Allocator, Any]:
        memory, over = layout.device.allocate, Array._over

        def allocate(request: tuple[Layout, int], stream: int) -> tuple[Array, int]:
            owner, address = memory(request[1])
            return over(request[0], address, owner), address

        return allocate, (symbolic.apply(Layout, *layout), layout.nbytes)

    def writable(self, array: Array) -> bool:
        return array._writable

    def claim(self, array: Array) -> bool:
        if array._borrowed:
            array._borrowed.note_write()
        return array._writable

    def borrowed(self, array: Array) -> Borrowed | None:
        return array._borrowed


# An ndarray's data pointer follows its object header: NumPy's own PyArray_DATA macro fixes that in every
# extension. Reading it there takes a tenth of the time of `.ctypes.data`, which would dominate a small call.
_DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
"""Entry `id(array) // _WORD` is that array's."""
_WORD = ctypes.sizeof(ctypes.c_size_t)


class NumPy(Library):
    def __init__(self) -> None:
        if self.address(trial := np.empty(1)) != trial.ctypes.data:  # A wrong guess would be a wild write.
            raise DeviceError(f"NumPy {np.__version__} lays out its arrays in a way that nkern does not know")

    def probe(self, array: np.ndarray) -> tuple[Description, int]:
        return (array.shape, array.strides, array.dtype), _DATA_POINTERS[id(array) // _WORD]

    def layout(self, array: np.ndarray, subject: str) -> Layout:
        return Layout(registry.opened("cpu"), element_type(array.dtype, subject), array.shape, array.strides)

    def allocator(self, layout: Layout) -> tuple[Allocator, Any]:
        dtype, empty = layout.dtype, np.empty

        def allocate(shape: Shape, stream: int) -> tuple[np.ndarray, int]:
            array = empty(shape, dtype)
            return array, _DATA_POINTERS[id(array) // _WORD]

        return allocate, layout.shape

    def writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable


class CuPy(Library):
    has_current_stream = True

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def probe(self, array: Any) -> tuple[Description, int]:
        data = array.data
        address = data.ptr
        return (array.shape, array.strides, array.dtype, data.device_id, address & 15), address

    def layout(self, array: Any, subject: str) -> Layout:
        device = registry.opened("cuda", array.device.id)
        return Layout(device, element_type(array.dtype, subject), array.shape, array.strides)

    def allocator(self, layout: Layout) -> tuple[Allocator, Any]:
        cupy, dtype, index = self._cupy, layout.dtype, layout.device.index
        ndarray, current = cupy.ndarray, cupy.cuda.runtime.getDevice

        def allocate(shape: Shape, stream: int) -> tuple[Any, int]:
            if current() == index:
                array = ndarray(shape, dtype)
            else:
                with cupy.cuda.Device(index):
                    array = ndarray(shape, dtype)
            return array, array.data.ptr

        return allocate, layout.shape

    def stream(self, array: Any, index: int) -> int:
        return self._cupy.cuda.get_current_stream(index).ptr


class Numba(Library):
    def __init__(self) -> None:
        from numba import cuda

        self._cuda = cuda

    def probe(self, array: Any) -> tuple[Description, int]:
        address = array.__cuda_array_interface__["data"][0]
        return (array.shape, array.strides, array.dtype, gpu_at(address), address & 15, self), address

    def layout(self, array: Any, subject: str) -> Layout:
        device = gpu_at(array.__cuda_array_interface__["data"][0])
        return Layout(device, element_type(array.dtype, subject), tuple(array.shape), tuple(array.strides))

    def allocator(self, layout: Layout) -> tuple[Allocator, Any]:
        dtype, index = layout.dtype, layout.device.index

        def allocate(shape: Shape, stream: int) -> tuple[Any, int]:
            with self._cuda.gpus[index]:
                array = self._cuda.device_array(shape, dtype)
            return array, array.__cuda_array_interface__["data"][0]

        return allocate, layout.shape

    def stream(self, array: Any, index: int) -> int:
        return array.__cuda_array_interface__["stream"] or 0


def gpu_at(address: int) -> Device:
    """The GPU that holds `address`; the current one for the null address of an empty array."""
    return (
        registry.opened("cuda", registry.module_of("cuda").index_of(address)) if address else registry.resolve("cuda")
    )
