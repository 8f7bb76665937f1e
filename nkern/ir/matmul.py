"""What a target is asked to multiply, on operands that have no address yet."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nkern.core.dtypes import DType, arithmetic
from nkern.ir.formats import Weight
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.reduce import clear
from nkern.ir.task import Task


@dataclass(frozen=True)
class MatmulTask(Task):
    """`y = activation(x @ weight.T + bias) + residual`, for each of (batches, heads) matrices.

    Nothing is empty, and any strides may come, 0 among them. With a bias or a quantised weight there is one matrix.
    `y` shares no memory with an input, except that it may be the very same view as `residual`.
    """

    family = "matmul"

    x: Operand
    """(batches, heads, M, K)"""
    weight: Weight
    y: Operand
    """(batches, heads, M, N), as are the next two. The bias is broadcast to that shape."""
    bias: Operand | None = None
    residual: Operand | None = None
    activation: str | None = None

    @property
    def count(self) -> int:
        """How many matrices there are."""
        return self.y.shape[0] * self.y.shape[1]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.x.shape[2], *self.weight.shape

    @property
    def arithmetic(self) -> DType:
        return arithmetic(self.x.dtype)


@dataclass(frozen=True)
class DequantTask(Task):
    """Write a quantised matrix's weights to `y`, whose rows are contiguous and not float64."""

    family = "dequant"

    weight: Weight
    y: Operand


def one_matrix(operand: Operand, staged: Callable[[Operand], Operand]) -> Operand:
    """`operand` with all its rows on one axis, by way of a copy if no single stride walks them."""
    rows = operand.flattened(0, -1)
    return rows.view((1, 1, *rows.shape), (0, 0, *rows.strides)) if rows else one_matrix(staged(operand), staged)


def run_matmul(plan: Plan, task: MatmulTask) -> None:
    """K may be 0 here."""
    if not task.x.size:  # A sum of no terms is a sum of one that is 0.
        zero = plan.scratch((1,), task.x.dtype)
        clear(plan, zero)
        *batch, rows, columns = task.y.shape
        weight = Weight.dense(zero.broadcast((*batch, columns, 1)))
        task = replace(task, x=zero.broadcast((*batch, rows, 1)), weight=weight)
    plan.add(task)
