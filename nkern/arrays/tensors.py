"""The adapter for torch's tensors."""

import contextlib
from typing import Any

import torch
from torch.autograd.graph import increment_version

from nkern.arrays import torch_compat
from nkern.arrays.layout import Layout
from nkern.arrays.libraries import Allocator, Description, Library
from nkern.arrays.torch_compat import has_dispatch_mode, has_function_mode, is_dual, is_jit_tracing, is_transforming
from nkern.core import registry, strides
from nkern.core.dtypes import HELD, DTypeLike, element_type
from nkern.core.strides import Shape
from nkern.errors import DeviceError

PLAIN = (torch.Tensor, torch.nn.Parameter)

_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in HELD}
_LARGEST_OFFSET = 1 << 40


class TensorMemory:
    """A `Borrowed` for a tensor. Holding its storage is not enough: torch moves or frees what a storage points to."""

    __slots__ = ("_address", "_nbytes", "_storage", "_tensor")

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._storage = tensor, tensor.untyped_storage()
        self._address, self._nbytes = tensor.data_ptr(), self._storage.nbytes()

    def check(self, subject: str) -> None:
        if self._tensor.data_ptr() != self._address or self._storage.nbytes() != self._nbytes:
            raise RuntimeError(
                f"{subject} lies in a tensor whose memory torch has since moved or freed, "
                "as Module.to, share_memory_ and resize_ do"
            )

    def note_write(self) -> None:
        increment_version(self._tensor)


class Torch(Library):
    has_current_stream = True
    lends_scratch = True
    counts_elements = True

    def probe(self, array: Any) -> tuple[Description, int]:
        if has_dispatch_mode() or has_function_mode() or is_transforming() or is_jit_tracing():
            raise RuntimeError("a mode of torch's is active")
        address = array.data_ptr()
        if (address < _LARGEST_OFFSET and not has_memory(array)) or array.is_neg() or is_dual(array):
            raise RuntimeError("the tensor's memory does not hold its values")
        tracked = array.requires_grad and torch.is_grad_enabled()
        return (array.shape, array.stride(), array.dtype, array.device, address & 15, tracked), address

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def layout(self, array: Any, subject: str) -> Layout:
        if array.device.type not in ("cpu", "cuda") or (array.is_cuda and torch.version.hip):
            raise DeviceError(f"{subject} is on torch's {array.device}, expected the CPU or an NVIDIA GPU")
        if kind := unserved(array):
            raise TypeError(f"{subject} is {kind}, expected a dense tensor with plain strided memory")
        dtype = element_type(array.dtype, subject)
        device = registry.opened(array.device.type, array.device.index or 0)
        return Layout(device, dtype, tuple(array.shape), tuple(step * dtype.itemsize for step in array.stride()))

    def allocator(self, layout: Layout) -> tuple[Allocator, Any]:
        empty = torch_compat.allocator(torch.device(layout.device.name))

        def allocate(request: tuple[Shape, Shape, torch.dtype], stream: int) -> tuple[Any, int]:
            array = empty(*request)
            address = array.data_ptr()
            if not address and array.numel():
                raise RuntimeError("torch is making tensors without memory, expected no mode that rewrites its ops")
            return array, address

        return allocate, (layout.shape, strides.packed(layout.shape, 1), _DTYPES[layout.dtype])

    def stream(self, array: Any, index: int) -> int:
        return torch_compat.current_stream(index)

    def claim(self, array: Any) -> bool:
        increment_version(array)
        return True

    def borrowed(self, array: Any) -> TensorMemory:
        return TensorMemory(array)

    def detached(self, array: Any, subject: str) -> Any:
        if torch_compat.is_tracing():
            raise TypeError(f"{subject} is a tensor that torch is tracing, which would not see it read")
        with torch_compat.without_modes() if has_dispatch_mode() or has_function_mode() else contextlib.nullcontext():
            return array.detach()


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else _DTYPES[dtype]


def has_memory(tensor: Any) -> bool:
    """Where a storage has none, a view's address is just its offset."""
    try:
        address = tensor.data_ptr()
        return address > _LARGEST_OFFSET or address != tensor.storage_offset() * tensor.itemsize or not tensor.numel()
    except RuntimeError:
        return False


def unserved(tensor: Any) -> str | None:
    """What `tensor` is, if its values cannot be read from its address."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return "a nested tensor" if tensor.is_nested else f"a tensor of layout {tensor.layout}"
    if torch_compat.is_transformed(tensor):
        return "inside a torch.func transform"
    if is_jit_tracing():
        return "being traced by torch.jit, which would not see the call"
    if tensor.is_neg() or is_dual(tensor):
        return "a lazily negated view" if tensor.is_neg() else "a dual tensor of forward-mode autograd"
    return None if has_memory(tensor) else f"a {type(tensor).__name__} without memory of its own"
