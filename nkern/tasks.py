"""What a target is asked to run: one kernel over a grid of elements, on operands that have no address yet."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from nkern import strides
from nkern.dtypes import FLOAT32, FLOAT64, DType
from nkern.strides import Shape

Launch = Callable[[list[int], int], None]
"""A prepared kernel. It takes a call's addresses, by slot, and a CUDA stream (0 elsewhere)."""

Access = Literal["contiguous", "broadcast", "strided", "repeated"]

ROUND_BYTES = 32
"""Room for what one segment of a row adds to one round of reduction: up to four float64 numbers."""

LONGEST_CHAIN = 512
"""The most terms to add one after another. Like terms all round the same way, so the error grows with their count."""


@dataclass(frozen=True)
class Operand:
    """A strided view of whichever memory a call puts in `slot`."""

    name: str
    slot: int
    dtype: DType
    shape: Shape
    strides: Shape
    skew: int = 0
    """The slot's address modulo 16, which decides how wide a GPU's loads may be."""
    offset: int = 0
    """Bytes from the slot's address to the first element."""
    repeat: int = 1
    """How many columns in a row share each element: the pixels of a channel share its weight."""
    parameter: bool = False
    """Whether this is a weight or bias, which many rows read and the cache keeps."""
    depth: int = 1
    pitch: int = 0
    """A kernel may itself step along one more axis, of `depth` entries `pitch` bytes apart."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def access(self) -> Access:
        """How the elements of a row lie."""
        step = self.strides[-1]
        if step == 0:
            return "broadcast"
        return "repeated" if self.repeat > 1 else "contiguous" if step == self.dtype.itemsize else "strided"

    @property
    def is_transposed(self) -> bool:
        """Whether an element is nearer to the next row's than to the next in its own."""
        return 0 < abs(self.strides[-2]) < abs(self.strides[-1])

    @property
    def reach(self) -> tuple[int, int]:
        """The range of bytes that a kernel may touch, measured from the first element."""
        width = self.shape[-1]
        columns = min(width, strides.ceil_div(width, self.repeat) + 1)
        return strides.extent(self.view((max(self.depth, 1), *self.shape[:-1], columns), (self.pitch, *self.strides)))

    def view(self, shape: Shape, strides: Shape) -> Self:
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> Self:
        own = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return self.view(shape, (0,) * (len(shape) - len(own)) + own)

    def unsqueezed(self) -> Self:
        """With a last axis of one, so that each element stands for a row."""
        return self.view((*self.shape, 1), (*self.strides, 0))

    def permuted(self, order: list[int]) -> Self:
        return self.view(tuple(self.shape[axis] for axis in order), tuple(self.strides[axis] for axis in order))

    def split(self, axis: int, outer: int, inner: int) -> Self:
        """The same elements, with `axis` cut into `outer` runs of `inner`."""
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

    def sliced(self, axis: int, start: int, stop: int) -> Self:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])


Operands = dict[str, Operand | None]
"""A kernel's array parameters, by name and in order; None stands for an absent one."""


@dataclass(frozen=True)
class Task:
    """One kernel over `shape`, which every operand has too. The last axis is a row; there is at least one more."""

    kernel: str
    """As "family.name": the same on every target."""
    shape: Shape
    inputs: Operands
    outputs: Operands
    scalars: dict[str, float | int] = field(default_factory=dict)
    activation: str | None = None
    """The function that an activation or gate kernel applies."""

    rounds: int = 0
    """How many reductions a row kernel makes, one after another."""
    sums: Operands = field(default_factory=dict)
    """Partial sums over rows, packed as (parts, period, width). The target chooses how many parts."""
    period: int = 1
    """Row r adds to entry r % period of each part."""
    totals: Operand | None = None
    """For rows cut into segments, each segment's share of each round: (rounds, rows, segments, ROUND_BYTES)."""
    stage: int = 0
    """The round that this launch works out. At `rounds` all are known, and the outputs are written."""

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def operands(self) -> Operands:
        return self.inputs | self.outputs

    @property
    def present(self) -> list[Operand]:
        return [operand for operand in self.operands.values() if operand]

    @property
    def writing(self) -> bool:
        return self.stage == self.rounds

    @property
    def summing(self) -> bool:
        return any(self.sums.values())

    @property
    def most_parts(self) -> int:
        """Of each sum. Together they then take at most half the bytes of the smallest input."""
        item = min(x.dtype.itemsize for x in self.inputs.values() if x and not x.parameter)
        return self.rows * item // (2 * self.arithmetic.itemsize * sum(map(bool, self.sums.values())))

    @property
    def arithmetic(self) -> DType:
        return FLOAT64 if any(operand.dtype == FLOAT64 for operand in self.present) else FLOAT32

    @property
    def lies_across(self) -> bool:
        """Whether rows lie side by side, as in a softmax over any axis but the last, with room for four or more."""
        read = any(x and x.is_transposed and abs(x.strides[-1]) >= 4 * x.dtype.itemsize for x in self.inputs.values())
        written = all(y.is_transposed or y.access == "broadcast" for y in self.outputs.values() if y)
        return read and written and not self.summing

    def sum_rows(self) -> list[Operand | None]:
        """Each sum as one row, with its other entries a `pitch` apart."""
        size = self.arithmetic.itemsize
        row = {"shape": (1, self.width), "strides": (0, size), "pitch": self.width * size}
        return [total and replace(total, **row) for total in self.sums.values()]  # type: ignore[arg-type]

    def changed(self, change: Callable[[Operand], Operand]) -> Self:
        """This task with `change` applied to each input and output."""
        inputs = {name: operand and change(operand) for name, operand in self.inputs.items()}
        outputs = {name: operand and change(operand) for name, operand in self.outputs.items()}
        shape = next(operand for operand in inputs.values() if operand).shape
        return replace(self, shape=shape, inputs=inputs, outputs=outputs)

    def simplified(self, *, keep_rows: bool) -> Self:
        """This task on the fewest axes. Unless `keep_rows`, rows may be joined, in the first output's memory order."""
        task = self
        if not keep_rows:
            lead = next(operand for operand in self.outputs.values() if operand)
            order = sorted(range(len(self.shape)), key=lambda axis: -abs(lead.strides[axis]))
            task = self.changed(lambda operand: operand.permuted(order))
        free = len(task.shape) - keep_rows
        operands = task.present
        shape, steps = strides.merged(task.shape[:free], [operand.strides[:free] for operand in operands])
        shape += task.shape[free:]
        found = {operand: own + operand.strides[free:] for operand, own in zip(operands, steps)}
        extra = max(2 - len(shape), 0)
        return task.changed(lambda operand: operand.view((1,) * extra + shape, (0,) * extra + found[operand]))
