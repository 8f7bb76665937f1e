"""What a target is asked to run: one kernel over a grid of elements, on operands that have no address yet."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from nkern.core import strides
from nkern.core.dtypes import FLOAT32, FLOAT64, DType
from nkern.core.strides import Shape
from nkern.ir.formula import Formula
from nkern.ir.operand import Operand, Operands

PASS_BYTES = 32
"""Room for what one split of a row adds to one pass of reduction: up to four float64 numbers."""

LONGEST_CHAIN = 512
"""The most terms to add one after another. Like terms all round the same way, so the error grows with their count."""


class Task:
    """Work for a target. Each has a module `launch/<family>.py` for it."""

    family: ClassVar[str]


@dataclass(frozen=True)
class GridTask(Task):
    """One kernel over `shape`, which every operand has too. The last axis is a row; there is at least one more."""

    kernel: str
    """As "family.name": the same on every target."""
    shape: Shape
    inputs: Operands
    outputs: Operands
    scalars: dict[str, Any] = field(default_factory=dict)
    """Floats, integers of 32 bits, or None for an absent one."""
    activations: tuple[str | None, ...] = ()
    """Functions of kernels/activation for the kernel to apply, with the scalars. None is the identity."""
    formula: Formula = field(default=(), kw_only=True)
    """If it has one, that is its kernel."""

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
    def arithmetic(self) -> DType:
        return FLOAT64 if any(operand.dtype == FLOAT64 for operand in self.present) else FLOAT32

    def changed(self, change: Callable[[Operand], Operand]) -> Self:
        """This task with `change` applied to each input and output."""
        inputs = {name: operand and change(operand) for name, operand in self.inputs.items()}
        outputs = {name: operand and change(operand) for name, operand in self.outputs.items()}
        shape = next(operand for operand in (inputs | outputs).values() if operand).shape
        return replace(self, shape=shape, inputs=inputs, outputs=outputs)

    def settled(self, *, keep_rows: bool) -> Self:
        """This task as a target takes it: every operand of the task's shape, on the fewest axes.

        Unless `keep_rows`, rows may be joined, in the first output's memory order.
        """
        task = self.changed(lambda operand: operand.broadcast(self.shape))
        if not keep_rows:
            lead = next(operand for operand in task.outputs.values() if operand)
            order = sorted(range(len(self.shape)), key=lambda axis: -abs(lead.strides[axis]))
            task = task.changed(lambda operand: operand.permuted(order))
        free = len(task.shape) - keep_rows
        operands = task.present
        shape, steps = strides.merged(task.shape[:free], [operand.strides[:free] for operand in operands])
        shape += task.shape[free:]
        found = {operand: own + operand.strides[free:] for operand, own in zip(operands, steps)}
        extra = max(2 - len(shape), 0)
        return task.changed(lambda operand: operand.view((1,) * extra + shape, (0,) * extra + found[operand]))


@dataclass(frozen=True)
class MapTask(GridTask):
    """The kernel is called on every element."""

    family = "map"


@dataclass(frozen=True)
class ReduceTask(Task):
    """Maps that share a kernel, which reduces the extra axis of `x`. They may run in any order."""

    family = "reduce"

    maps: tuple[MapTask, ...]


@dataclass(frozen=True)
class RowTask(GridTask):
    """The kernel is called on every row."""

    family = "rows"

    live_tiles: int = 1
    """How many numbers the kernel holds for each element, from its first pass to its last: its first inputs, often."""
    passes: int = 0
    """How many reductions a row kernel makes, one after another."""
    sums: Operands = field(default_factory=dict)
    """Partial sums over rows, packed as (partials, period, width). The target chooses how many."""
    finished: Operands = field(default_factory=dict)
    """Where each sum goes in the end."""
    period: int = 1
    """Row r adds to entry r % period of each partial."""
    totals: Operand | None = None
    """For rows cut into splits, each split's share of each pass: (passes, rows, splits, PASS_BYTES)."""
    current_pass: int = 0
    """The pass that this launch works out. At `passes` all are known, and the outputs are written."""

    @property
    def writing(self) -> bool:
        return self.current_pass == self.passes

    @property
    def summing(self) -> bool:
        return any(self.sums.values())

    @property
    def line(self) -> int:
        """The columns in each line of its folded operands, or 0 if it has none."""
        return next((x.repeat for x in self.present if x.access == "folded"), 0)

    @property
    def only_reduces(self) -> bool:
        """Whether it writes just one element for each row. Once the passes are known, one split can do that."""
        return not self.summing and all(y.access == "broadcast" for y in self.outputs.values() if y)

    @property
    def most_partials(self) -> int:
        """Of each sum. Together they then take at most half the bytes of the smallest input."""
        item = min(x.dtype.itemsize for x in self.inputs.values() if x and not x.parameter)
        return self.rows * item // (2 * self.arithmetic.itemsize * sum(map(bool, self.sums.values())))

    @property
    def lies_across(self) -> bool:
        """Whether rows lie side by side, as in a softmax over any axis but the last, with room for four or more."""
        read = any(x and x.is_transposed and abs(x.strides[-1]) >= 4 * x.dtype.itemsize for x in self.inputs.values())
        written = all(y.is_transposed or y.access == "broadcast" for y in self.outputs.values() if y)
        return read and written and not self.summing

    def sum_rows(self) -> list[Operand | None]:
        """Each sum as one row, with its other entries along the extra axis."""
        return [total and self.as_sum_row(total) for total in self.sums.values()]

    def as_sum_row(self, packed: Operand) -> Operand:
        size = packed.dtype.itemsize
        return packed.view((1, 1, self.width), (self.width * size, 0, size)).stepping(0)
