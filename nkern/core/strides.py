"""Arithmetic on shapes and strides. Strides are in bytes everywhere."""

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from nkern.core.dtypes import DType

Shape = tuple[int, ...]


class Strided(Protocol):
    """Anything laid out like an array."""

    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...


def packed(shape: Shape, itemsize: int) -> Shape:
    """The strides of a C-contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast(a: Shape, b: Shape) -> Shape:
    """The shape that two broadcast to, if they do. Unlike NumPy's function, it takes symbolic sizes."""
    a, b = (1,) * (len(b) - len(a)) + tuple(a), (1,) * (len(a) - len(b)) + tuple(b)
    return tuple(other if size == 1 else size for size, other in zip(a, b))


def is_packed(view: Strided) -> bool:
    """Whether `view` is C-contiguous."""
    expected = packed(view.shape, view.dtype.itemsize)
    return 0 in view.shape or all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, expected))


def extent(view: Strided) -> tuple[int, int]:
    """The range of bytes that `view` touches, measured from its first element."""
    if 0 in view.shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + view.dtype.itemsize


def fake_ndarray(view: Strided, address: int, owner: object = None, *, writable: bool = True) -> np.ndarray:
    """A NumPy array of `view`'s geometry at `address`, with unsigned elements.

    Only host memory may be read so. Give none a name in a function that can raise: tracebacks print their locals.
    """
    interface: dict[str, Any] = {
        "version": 3,
        "shape": tuple(map(int, view.shape)),
        "strides": tuple(map(int, view.strides)),
        "typestr": np.dtype(f"u{view.dtype.itemsize}").str,
        "data": (address or 256, not writable),  # Empty arrays may lie at 0, which NumPy takes for "no memory".
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def share_bytes(a: Strided, b: Strided, distance: int) -> bool:
    """Whether `a` and `b` may have a byte in common, when `a` starts `distance` bytes after `b`."""
    origin = 1 << 56
    try:
        return np.shares_memory(fake_ndarray(a, origin + distance), fake_ndarray(b, origin), 10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(view: Strided) -> bool:
    """Whether two elements of `view` may lie in the same place."""
    covered = view.dtype.itemsize
    for stride, size in sorted((abs(stride), size) for size, stride in zip(view.shape, view.strides) if size > 1):
        if stride < covered:
            return 0 not in view.shape
        covered += (size - 1) * stride
    return False


def merged(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The fewest axes, one at least, that walk several arrays of one shape in the same order."""
    axes: list[tuple[int, Shape]] = []
    for size, steps in zip(shape, zip(*strides)):
        if size == 1:
            continue
        if axes and all(outer == size * inner for outer, inner in zip(axes[-1][1], steps)):
            size *= axes.pop()[0]
        axes.append((size, steps))
    sizes, columns = zip(*axes or [(1, (0,) * len(strides))])
    return sizes, list(zip(*columns))


def spans(shape: Shape) -> Shape:
    """How many elements make up the last axis, the last two, and so on short of the whole."""
    return packed(shape, 1)[-2::-1]


def jumps(shape: Shape, strides: Shape) -> Shape:
    """Strides restated for a flat index `i`, innermost first.

    Element `i` lies at `i * jumps[0] + i // spans[0] * jumps[1] + i // spans[1] * jumps[2] + ...`,
    which takes no remainders, and stays right when padded with zero jumps.
    """
    carries = (strides[axis] - shape[axis + 1] * strides[axis + 1] for axis in reversed(range(len(shape) - 1)))
    return (strides[-1], *carries)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def are_multiples(distances: Iterable[int], unit: int) -> bool:
    return all(distance % unit == 0 for distance in distances)
