"""An array as a planner sees it: a view with no address yet."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from nkern.core import strides
from nkern.core.dtypes import BOOL, UINT8, DType
from nkern.core.strides import Shape

Access = Literal["contiguous", "broadcast", "strided", "repeated", "folded"]


class ExtraAxis(NamedTuple):
    """One more axis of an operand, along which a kernel steps by itself: to reduce it, or to pick from it."""

    size: int = 1
    stride: int = 0
    indexed: bool = False
    """Whether another operand's values say where."""
    paired: bool = False
    """Whether it has two entries, which a kernel loads and stores together."""
    folded: bool = False
    """Whether the columns that `repeat` counts are its entries, and so share no element."""


@dataclass(frozen=True)
class Operand:
    """A strided view of whichever memory a call puts in `arg`."""

    name: str
    arg: int
    dtype: DType
    shape: Shape
    strides: Shape
    misalignment: int = 0
    """That address modulo 16, which decides how wide a GPU's loads may be."""
    offset: int = 0
    """Bytes from that address to the first element."""
    repeat: int = 1
    """How many columns in a row share each element: the pixels of a channel share its weight."""
    parameter: bool = False
    """Whether this is a weight or bias, which many rows read and the cache keeps."""
    extra_axis: ExtraAxis = ExtraAxis()  # noqa: RUF009

    def __hash__(self) -> int:
        return hash((self.name, self.arg))  # The hash of a symbolic size would pin it.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def access(self) -> Access:
        """How the elements of a row lie."""
        step = self.strides[-1]
        if step == 0:
            return "broadcast"
        if self.repeat > 1:
            return "folded" if self.extra_axis.folded else "repeated"
        return "contiguous" if step == self.dtype.itemsize else "strided"

    @property
    def is_transposed(self) -> bool:
        """Whether an element is nearer to the next row's than to the next in its own."""
        return 0 < abs(self.strides[-2]) < abs(self.strides[-1])

    @property
    def is_interleaved(self) -> bool:
        """Whether a row's pairs lie one after another, with no gaps."""
        size = self.dtype.itemsize
        return self.extra_axis.paired and self.extra_axis.stride == size and self.strides[-1] == 2 * size

    @property
    def reach(self) -> tuple[int, int]:
        """The range of bytes that a kernel may touch, measured from the first element."""
        width = self.shape[-1]
        columns = min(width, strides.ceil_div(width, self.repeat) + 1)
        return strides.extent(
            self.view(
                (max(self.extra_axis.size, 1), *self.shape[:-1], columns), (self.extra_axis.stride, *self.strides)
            )
        )

    def view(self, shape: Shape, strides: Shape) -> Self:
        return replace(self, shape=shape, strides=strides)

    def stored(self) -> Self:
        """With the dtype that a kernel sees."""
        return replace(self, dtype=UINT8) if self.dtype == BOOL else self

    def broadcast(self, shape: Shape) -> Self:
        own = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return self.view(shape, (0,) * (len(shape) - len(own)) + own)

    def batched(self) -> Self:
        """A matrix as the only batch and head of a product's operand."""
        return self.broadcast((1, 1, *self.shape))

    def stepping(self, axis: int, *, indexed: bool = False) -> Self:
        """The first entry along `axis`, from which a kernel steps to the others."""
        shape, steps = list(self.shape), list(self.strides)
        extra_axis = ExtraAxis(shape.pop(axis), steps.pop(axis), indexed)
        return replace(self, shape=tuple(shape), strides=tuple(steps), extra_axis=extra_axis)

    def paired(self, interleaved: bool) -> Self:
        """Rows of half as many pairs: of neighbours, or of an element from each half."""
        last, count = len(self.shape) - 1, self.shape[-1] // 2
        first = self.split(last, count, 2).stepping(-1) if interleaved else self.split(last, 2, count).stepping(-2)
        return replace(first, extra_axis=first.extra_axis._replace(paired=True))

    def unsqueezed(self) -> Self:
        """With a last axis of one, so that each element stands for a row."""
        return self.view((*self.shape, 1), (*self.strides, 0))

    def permuted(self, order: list[int]) -> Self:
        return self.view(tuple(self.shape[axis] for axis in order), tuple(self.strides[axis] for axis in order))

    def transposed(self) -> Self:
        """With its last two axes exchanged."""
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    def split(self, axis: int, outer: int, inner: int) -> Self:
        """The same elements, with `axis` cut into `outer` pieces of `inner`."""
        stride = self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return self.view(shape, (*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :]))

    def flattened(self, start: int, stop: int | None = None) -> Self | None:
        """The same elements with the axes from `start` to `stop` as one, if one stride can walk them."""
        stop = len(self.shape) if stop is None else stop
        sizes, (steps,) = strides.merged(self.shape[start:stop], [self.strides[start:stop]])
        if len(sizes) > 1 and self.size:
            return None
        shape = (*self.shape[:start], math.prod(sizes), *self.shape[stop:])
        return self.view(shape, (*self.strides[:start], steps[-1], *self.strides[stop:]))

    def folded(self) -> Self:
        """The last two axes as one, which no stride can walk. Only a row task may have such an operand."""
        *outer, lines, line = self.shape
        rows = self.view((*outer, lines * line), self.strides[:-1])
        return replace(rows, repeat=line, extra_axis=ExtraAxis(line, self.strides[-1], folded=True))

    def unfolded(self, line: int) -> Self:
        """Each row as lines of so many columns, which is its `repeat` if it has one."""
        if self.repeat == 1:
            return self.split(len(self.shape) - 1, self.shape[-1] // line, line)
        lines = self.view((*self.shape[:-1], self.shape[-1] // line, line), (*self.strides, self.extra_axis.stride))
        return replace(lines, repeat=1, extra_axis=ExtraAxis())

    def contiguous_rows(self) -> Self | None:
        """The same elements with a contiguous last axis, if they lie so."""
        if self.shape[-1] > 1 and self.access != "contiguous":
            return None
        return self.view(self.shape, (*self.strides[:-1], self.dtype.itemsize))

    def sliced(self, axis: int, start: int, stop: int) -> Self:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])


Operands = dict[str, Operand | None]
"""A kernel's array parameters, by name and in order; None stands for an absent one."""
