"""One small adapter for each library whose arrays we read directly and allocate results from.

An adapter is made only once the caller has imported its library.
"""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nkern.arrays.array import Array, Borrowed
from nkern.arrays.layout import Layout
from nkern.core import registry
from nkern.core.device import Device
from nkern.core.dtypes import element_type

Allocator = Callable[[int], tuple[Any, int]]
"""Takes the call's stream, and returns a new array and its address."""


class Library(ABC):
    has_current_stream = False
    """Whether the library keeps a current CUDA stream, which ops then launch on."""
    lends_scratch = False
    """Whether its allocator is safe for temporaries inside a CUDA graph."""

    @abstractmethod
    def probe(self, array: Any) -> tuple[Hashable, int]:
        """A value that is equal for arrays that one program serves, and the address. This runs on every call.

        A RuntimeError sends the call the slow way, which finds out what is amiss.
        """

    def address(self, array: Any) -> int:
        return self.probe(array)[1]

    @abstractmethod
    def layout(self, array: Any, subject: str) -> Layout:
        """The array's layout. If we cannot serve it, the error's message opens with `subject`."""

    @abstractmethod
    def allocator(self, layout: Layout) -> Allocator:
        """What makes contiguous arrays of this layout."""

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
    def probe(self, array: Array) -> tuple[Hashable, int]:
        if array._borrowed:
            array._check()
        return (array._layout, array._address & 15), array._address

    def layout(self, array: Array, subject: str) -> Layout:
        array._check(subject)
        return array._layout

    def allocator(self, layout: Layout) -> Allocator:
        device, nbytes = layout.device, layout.nbytes

        def allocate(stream: int) -> tuple[Array, int]:
            owner, address = device.allocate(nbytes)
            return Array._over(layout, address, owner), address

        return allocate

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
    def probe(self, array: np.ndarray) -> tuple[Hashable, int]:
        return (array.dtype, array.shape, array.strides), _DATA_POINTERS[id(array) // _WORD]

    def layout(self, array: np.ndarray, subject: str) -> Layout:
        return Layout(registry.opened("cpu"), element_type(array.dtype, subject), array.shape, array.strides)

    def allocator(self, layout: Layout) -> Allocator:
        shape, dtype, empty = layout.shape, layout.dtype, np.empty

        def allocate(stream: int) -> tuple[np.ndarray, int]:
            array = empty(shape, dtype)
            return array, _DATA_POINTERS[id(array) // _WORD]

        return allocate

    def writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable


class CuPy(Library):
    has_current_stream = True

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def probe(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        address = data.ptr
        return (array.dtype, array.shape, array.strides, data.device_id, address & 15), address

    def layout(self, array: Any, subject: str) -> Layout:
        device = registry.opened("cuda", array.device.id)
        return Layout(device, element_type(array.dtype, subject), array.shape, array.strides)

    def allocator(self, layout: Layout) -> Allocator:
        cupy, shape, dtype, index = self._cupy, layout.shape, layout.dtype, layout.device.index
        ndarray, current = cupy.ndarray, cupy.cuda.runtime.getDevice

        def allocate(stream: int) -> tuple[Any, int]:
            if current() == index:
                array = ndarray(shape, dtype)
            else:
                with cupy.cuda.Device(index):
                    array = ndarray(shape, dtype)
            return array, array.data.ptr

        return allocate

    def stream(self, array: Any, index: int) -> int:
        return self._cupy.cuda.get_current_stream(index).ptr


class Numba(Library):
    def __init__(self) -> None:
        from numba import cuda

        self._cuda = cuda

    def probe(self, array: Any) -> tuple[Hashable, int]:
        address = array.__cuda_array_interface__["data"][0]
        return (self, array.dtype, array.shape, array.strides, gpu_at(address), address & 15), address

    def layout(self, array: Any, subject: str) -> Layout:
        device = gpu_at(array.__cuda_array_interface__["data"][0])
        return Layout(device, element_type(array.dtype, subject), tuple(array.shape), tuple(array.strides))

    def allocator(self, layout: Layout) -> Allocator:
        empty = functools.partial(self._cuda.device_array, layout.shape, layout.dtype)

        def allocate(stream: int) -> tuple[Any, int]:
            with self._cuda.gpus[layout.device.index]:
                array = empty()
            return array, array.__cuda_array_interface__["data"][0]

        return allocate

    def stream(self, array: Any, index: int) -> int:
        return array.__cuda_array_interface__["stream"] or 0


def gpu_at(address: int) -> Device:
    """The GPU that holds `address`; the current one for the null address of an empty array."""
    return (
        registry.opened("cuda", registry.module_of("cuda").index_of(address)) if address else registry.resolve("cuda")
    )
