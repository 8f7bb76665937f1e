"""One small adapter for each library whose arrays we read directly and allocate results from.

An adapter is made only once the caller has imported its library.
"""

import contextlib
import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nkern import targets
from nkern.arrays.array import Array
from nkern.arrays.layout import Layout
from nkern.dtypes import STORED, as_dtype
from nkern.errors import DeviceError

Allocator = Callable[[int], tuple[Any, int]]
"""Takes the call's stream, and returns a new array and its address."""


class Library(ABC):
    has_current_stream = False
    """Whether the library keeps a current CUDA stream, which ops then launch on."""
    lends_scratch = False
    """Whether its allocator is safe for temporaries inside a CUDA graph."""

    @abstractmethod
    def probe(self, array: Any) -> tuple[Hashable, int]:
        """A value that is equal for arrays that one program serves, and the address. This runs on every call."""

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

    def detached(self, array: Any) -> Any:
        """The array as plain data."""
        return array


class Own(Library):
    def probe(self, array: Array) -> tuple[Hashable, int]:
        return (array._layout, array._address & 15), array._address

    def layout(self, array: Array, subject: str) -> Layout:
        return array._layout

    def allocator(self, layout: Layout) -> Allocator:
        device, nbytes = layout.device, layout.nbytes

        def allocate(stream: int) -> tuple[Array, int]:
            owner, address = device.allocate(nbytes)
            return Array._over(layout, address, owner), address

        return allocate

    def writable(self, array: Array) -> bool:
        return array._writable


# An ndarray's data pointer follows its object header: NumPy's own PyArray_DATA macro fixes that in every
# extension. Reading it there takes a tenth of the time of `.ctypes.data`, which would dominate a small call.
_DATA_POINTERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
"""Entry `id(array) // _WORD` is that array's."""
_WORD = ctypes.sizeof(ctypes.c_size_t)


class NumPy(Library):
    def probe(self, array: np.ndarray) -> tuple[Hashable, int]:
        return (array.dtype, array.shape, array.strides), _DATA_POINTERS[id(array) // _WORD]

    def layout(self, array: np.ndarray, subject: str) -> Layout:
        return Layout(targets.opened("cpu"), as_dtype(array.dtype, subject), array.shape, array.strides)

    def allocator(self, layout: Layout) -> Allocator:
        shape, dtype, empty = layout.shape, layout.dtype, np.empty

        def allocate(stream: int) -> tuple[np.ndarray, int]:
            array = empty(shape, dtype)
            return array, _DATA_POINTERS[id(array) // _WORD]

        return allocate

    def writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable


class Torch(Library):
    has_current_stream = True
    lends_scratch = True

    def __init__(self) -> None:
        import torch

        self._torch, self._forward_ad = torch, torch.autograd.forward_ad
        self._is_tracing = torch._C._is_tracing
        self._dtypes = {dtype: getattr(torch, dtype.name) for dtype in STORED}

    def probe(self, array: Any) -> tuple[Hashable, int]:
        address = array.data_ptr()
        tracked = array.requires_grad and self._torch.is_grad_enabled()
        is_dual = self._forward_ad._current_level >= 0 and self._is_dual(array)
        unusual = not address or array.is_neg() or is_dual or self._is_tracing()
        return (array.dtype, array.shape, array.stride(), array.device, address & 15, tracked, unusual), address

    def layout(self, array: Any, subject: str) -> Layout:
        torch = self._torch
        if array.device.type not in ("cpu", "cuda") or (array.is_cuda and torch.version.hip):
            raise DeviceError(f"{subject} is on torch's {array.device}, expected the CPU or an NVIDIA GPU")
        if kind := self._unserved(array):
            raise TypeError(f"{subject} is {kind}, expected a dense tensor with plain strided memory")
        dtype = as_dtype(array.dtype, subject)
        device = targets.opened(array.device.type, array.device.index or 0)
        return Layout(device, dtype, tuple(array.shape), tuple(step * dtype.itemsize for step in array.stride()))

    def allocator(self, layout: Layout) -> Allocator:
        torch, shape, dtype = self._torch, layout.shape, self._dtypes[layout.dtype]
        steps = tuple(stride // layout.dtype.itemsize for stride in layout.strides)
        empty, device = torch.empty_strided, torch.device(layout.device.name)

        def allocate(stream: int) -> tuple[Any, int]:
            array = empty(shape, steps, dtype=dtype, device=device)
            return array, array.data_ptr()

        return allocate

    def stream(self, array: Any, index: int) -> int:
        return self._torch._C._cuda_getCurrentRawStream(index)

    def claim(self, array: Any) -> bool:
        # So that autograd notices if a tensor saved for a backward pass is overwritten.
        self._torch.autograd.graph.increment_version(array)
        return True

    def detached(self, array: Any) -> Any:
        return array.detach()

    def _is_dual(self, array: Any) -> bool:
        return self._forward_ad.unpack_dual(array).tangent is not None

    def _unserved(self, array: Any) -> str | None:
        torch = self._torch
        if array.is_nested or array.layout != torch.strided:
            return "a nested tensor" if array.is_nested else f"a tensor of layout {array.layout}"
        if torch._C._functorch.is_functorch_wrapped_tensor(array):
            return "inside a torch.func transform"
        if torch.jit.is_tracing():
            return "being traced by torch.jit, which would not see the call"
        if array.is_neg() or self._is_dual(array):
            return "a lazily negated view" if array.is_neg() else "a dual tensor of forward-mode autograd"
        with contextlib.suppress(RuntimeError):
            if array.data_ptr() or not array.numel():
                return None
        return f"a {type(array).__name__} without memory of its own"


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
        device = targets.opened("cuda", array.device.id)
        return Layout(device, as_dtype(array.dtype, subject), array.shape, array.strides)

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
        return Layout(device, as_dtype(array.dtype, subject), tuple(array.shape), tuple(array.strides))

    def allocator(self, layout: Layout) -> Allocator:
        empty = functools.partial(self._cuda.device_array, layout.shape, layout.dtype)

        def allocate(stream: int) -> tuple[Any, int]:
            with self._cuda.gpus[layout.device.index]:
                array = empty()
            return array, array.__cuda_array_interface__["data"][0]

        return allocate

    def stream(self, array: Any, index: int) -> int:
        return array.__cuda_array_interface__["stream"] or 0


def gpu_at(address: int) -> targets.Device:
    """The GPU that holds `address`; the current one for the null address of an empty array."""
    current = targets.resolve("cuda")
    if not address:
        return current
    from nkern.cuda import driver

    return targets.opened("cuda", driver.ordinal_of(address))
