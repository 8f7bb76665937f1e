"""`Array`: strided storage on any device."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nkern.arrays import dlpack
from nkern.arrays.layout import Layout
from nkern.core import hooks, strides
from nkern.core.dtypes import BFLOAT16, DType, DTypeLike
from nkern.core.strides import Shape
from nkern.errors import ShapeError, kind_of

_SHOWN = 1000  # `repr` fetches the values of arrays up to this size.


class Borrowed(Protocol):
    """Memory whose library may move it, and wants to hear of writes to it."""

    def check(self, subject: str) -> None:
        """Raise a RuntimeError if it has moved."""

    def note_write(self) -> None:
        """So that autograd notices if it had saved this memory for a backward pass."""


class ArrayOps(NamedTuple):
    """What an Array needs of the layers above it. `nkern.ops.movement` provides them, as `nkern` is imported."""

    copy: Callable[..., "Array"]
    to_numpy: Callable[[Any], np.ndarray]
    asarray: Callable[..., "Array"]


def _reduction(name: str) -> Callable[..., "Array"]:
    def reduce(self: "Array", axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Array":
        """As NumPy's, over one axis, several or all."""
        return self._operators.reduced(name, self, axis, keepdims)

    reduce.__name__, reduce.__qualname__ = name, f"Array.{name}"
    return reduce


def _is_comparable(other: object) -> bool:
    return isinstance(other, numbers.Number | list | tuple | range) or hasattr(other, "shape")


class Array(NDArrayOperatorsMixin):
    """An array on the CPU, a CUDA GPU or a WebGPU device. Make one with `asarray`, `empty` or `zeros`.

    It has views, and NumPy's operators, which run on its device. On CUDA it is ordered on the default stream.

    >>> x = nk.zeros((4, 6), dtype="float16")
    >>> x[::2, 1:].T.shape
    (5, 2)
    >>> x[0] = 3
    >>> float(np.sqrt(x + 1).max())
    2.0
    """

    __slots__ = ("__weakref__", "_address", "_borrowed", "_layout", "_owner", "_writable")
    _ops: ClassVar[ArrayOps]
    _operators: ClassVar[ModuleType]
    """Likewise `nkern.ops.fuse.operators`."""
    _layout: Layout
    _address: int
    _owner: object
    _writable: bool
    _borrowed: Borrowed | None

    def __init__(self) -> None:
        raise TypeError("make an nkern.Array with nkern.asarray, nkern.empty or nkern.zeros")

    @classmethod
    def _over(
        cls, layout: Layout, address: int, owner: object, writable: bool = True, borrowed: Borrowed | None = None
    ) -> Self:
        array = object.__new__(cls)
        array._layout, array._address, array._owner, array._writable = layout, address, owner, writable
        array._borrowed = borrowed
        return array

    @classmethod
    def _allocate(cls, layout: Layout) -> Self:
        owner, address = layout.device.allocate(layout.nbytes)
        return cls._over(layout, address, owner)

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def device(self) -> str:
        return self._layout.device.name

    @property
    def T(self) -> "Array":
        return self.transpose()

    def transpose(self, *axes: Any) -> "Array":
        """A view with its axes in the given order, or reversed."""
        try:
            return self._view(self._fake_ndarray().transpose(*axes))
        except ValueError as error:
            raise ShapeError(f"transpose: {error}") from None

    def reshape(self, *shape: Any) -> "Array":
        """The same elements in another shape: a view if the strides allow one, and otherwise a copy."""
        try:
            wanted = np.broadcast_to(False, self.size).reshape(*shape).shape
        except ValueError as error:
            raise ShapeError(f"reshape: {error}") from None
        try:
            return self._view(self._fake_ndarray().reshape(wanted, copy=False))
        except ValueError:
            return self._ops.copy(self).reshape(wanted)

    def __getitem__(self, index: Any) -> "Array":
        """A view, by integers, slices, None and `...`."""
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            if isinstance(item, bool) or not (item is ... or isinstance(item, int | np.integer | slice | None)):
                raise TypeError(f"index is {kind_of(item)}, expected integers or slices; see nkern.take")
        # With an ellipsis NumPy returns a view even of one element, which it would otherwise read.
        return self._view(self._fake_ndarray()[items if ... in items else (*items, ...)])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def item(self) -> int | float:
        """The one element, once its device has computed it."""
        if self.size != 1:
            raise ShapeError(f"the array has shape {self.shape}, expected one element to make a number or a truth of")
        return self._fetched().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(
                f"the array is {self.dtype} of shape {self.shape}, expected one integer to make an index of"
            )
        return int(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(self.item(), digits)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def tolist(self) -> Any:
        return self._fetched().tolist()

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "Array":
        """Cast as `nkern.copy` does, or to bool."""
        return self if not copy and self.dtype == dtype else self._operators.converted(self, dtype)

    def copy(self) -> "Array":
        return self._ops.copy(self)

    def clip(self, min: Any = None, max: Any = None) -> "Array":
        floored: Any = self if min is None else np.maximum(self, min)
        return np.minimum(floored, max) if max is not None else floored.copy() if min is None else floored

    sum, mean, var, max, min, any, all = map(_reduction, ("sum", "mean", "var", "max", "min", "any", "all"))

    def __setitem__(self, index: Any, value: Any) -> None:
        """To a view, from anything that broadcasts to it; or of one number, where a bool Array is true."""
        self._operators.assign(self, index, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **named: Any) -> Any:
        return self._operators.ufunc(ufunc, method, args, named)

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> Any:
        return self._operators.function(function, args, named)

    def __eq__(self, other: object) -> Any:
        return super().__eq__(other) if _is_comparable(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return super().__ne__(other) if _is_comparable(other) else NotImplemented

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        shown = self.size <= _SHOWN and not hooks.is_recording(self._layout.device)
        values = np.array2string(self._fetched(), separator=", ", prefix="Array(") + ", " if shown else ""
        return f"Array({values}shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold the values; an address would mean nothing to them."""
        return partial(self._ops.asarray, device=self.device), (np.array(self._fetched()),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.device != "cpu":
            raise TypeError(f"the array is on {self.device}; fetch it with nkern.to_numpy")
        return np.array(self._fake_ndarray().view(self.dtype), dtype=dtype, copy=copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # The interface cannot spell bfloat16; without it NumPy turns to __array__.
        if self.device != "cpu" or self.dtype == BFLOAT16:
            raise AttributeError("__array_interface__")
        return self._interface()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._layout.device.has_streams:
            raise AttributeError("__cuda_array_interface__")
        return self._interface() | {"stream": 1}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self._layout.device)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on {self.device}; move it with nkern.asarray")
        if copy:
            return self._ops.copy(self).__dlpack__(stream=stream, max_version=max_version)
        if any(size > 1 and stride < 0 for size, stride in zip(self.shape, self._layout.strides)):
            # Such a capsule makes torch abort the process.
            raise BufferError("the array has a negative stride, which few libraries can borrow; see nkern.copy")
        self._check()
        if stream not in (None, -1, 1):
            self._layout.device.order(0, int(stream))
        return dlpack.export(self._layout, self._address, self._owner, self._writable, max_version)

    def _fetched(self) -> np.ndarray:
        return self._ops.to_numpy(self)

    def _check(self, subject: str = "the array") -> None:
        if self._borrowed:
            self._borrowed.check(subject)

    def _interface(self) -> dict[str, Any]:
        self._check()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if strides.is_packed(self._layout) else self._layout.strides,
            "typestr": self.dtype.str,
            "data": (self._address, not self._writable),
        }

    def _fake_ndarray(self) -> np.ndarray:
        self._check()
        return strides.fake_ndarray(self._layout, self._address, self._owner, writable=self._writable)

    def _view(self, fake_ndarray: np.ndarray) -> "Array":
        layout = self._layout._replace(shape=fake_ndarray.shape, strides=fake_ndarray.strides)
        address = fake_ndarray.__array_interface__["data"][0] if fake_ndarray.size else self._address
        return Array._over(layout, address, self._owner, self._writable, self._borrowed)
