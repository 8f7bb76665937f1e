"""Making new arrays."""

import operator
from collections.abc import Iterable

from nkern.arrays.array import Array
from nkern.arrays.layout import Layout
from nkern.core import registry
from nkern.core.dtypes import DTypeLike, as_dtype
from nkern.errors import ShapeError


def empty(shape: int | Iterable[int], *, dtype: DTypeLike = "float32", device: str = "cpu") -> Array:
    """A new contiguous Array whose contents are undefined.

    >>> nk.empty((2, 3), dtype="bfloat16").shape
    (2, 3)
    """
    return Array._allocate(_new_layout("empty", shape, dtype, device))


def zeros(shape: int | Iterable[int], *, dtype: DTypeLike = "float32", device: str = "cpu") -> Array:
    """A new contiguous Array of zeros.

    >>> nk.zeros(3, dtype="int32")
    Array([0, 0, 0], shape=(3,), dtype=int32, device='cpu')
    """
    layout = _new_layout("zeros", shape, dtype, device)
    array = Array._allocate(layout)
    if array.size:
        layout.device.clear(array._address, layout.nbytes)
    return array


def _new_layout(op: str, shape: int | Iterable[int], dtype: DTypeLike, device: str) -> Layout:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise TypeError(f"{op}: shape is {shape!r}, expected integers") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{op}: shape is {sizes}, expected no negative size")
    layout = Layout.packed(registry.resolve(device), as_dtype(dtype, f"{op}: dtype"), sizes)
    layout.device.check_dtype(layout.dtype, f"{op}: dtype")
    layout.device.check_size(layout.nbytes, f"{op}: shape {sizes}")
    return layout
