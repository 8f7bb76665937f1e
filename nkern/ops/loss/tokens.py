"""Plans cross-entropy on logits that are there: what every loss shares, from its options to its reduction."""

from dataclasses import dataclass
from typing import Any

from nkern.errors import ShapeError
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import clear, run_rows
from nkern.ir.task import MapTask, RowTask
from nkern.ops import checks
from nkern.ops.reduction import sum_first_axis

OPTIONS = {"ignore_index": int, "reduction": str, "label_smoothing": float, "softcap": float | None, "z_loss": float}

_LARGEST_INDEX = 2**31 - 1


@dataclass(frozen=True)
class Tokens:
    """A call's checked options and labels."""

    plan: Plan
    target: Operand
    ignore_index: int
    reduction: str
    scalars: dict[str, float | None]

    @classmethod
    def checked(cls, plan: Plan, options: tuple[Any, ...], rows: Operand, classes: int, target: Operand) -> "Tokens":
        """`rows` has one for each label."""
        ignore_index, reduction, smoothing, softcap, z_loss = options
        if abs(ignore_index := checks.integer(plan, "ignore_index", ignore_index)) > _LARGEST_INDEX:
            raise ValueError(f"{plan.op}: ignore_index is {ignore_index}, expected an integer of 32 bits")
        checks.one_of(plan, "reduction", reduction, ("mean", "sum", "none"))
        scalars = {
            "smoothing": checks.finite(plan, "label_smoothing", smoothing, 0, 1),
            "softcap": checks.softcap(plan, softcap),
            "z_loss": checks.finite(plan, "z_loss", z_loss),
        }
        checks.indices(plan, target, classes, ignore_index)
        checks.has_shape(plan, target, rows.shape[:-1], f"for {rows.name} of shape {rows.shape}")
        if target.size and not classes:
            raise ShapeError(f"{plan.op}: there are no classes, expected at least one")
        return cls(plan, target, ignore_index, reduction, scalars)

    @property
    def loss_shape(self) -> tuple[int, ...]:
        return self.target.shape if self.reduction == "none" else ()

    def loss_result(self) -> Operand:
        real = self.plan.arithmetic
        return self.plan.result(self.loss_shape, real, checks.compatible_dtypes(real), in_place=False)

    def check_grad(self, grad: Operand) -> None:
        checks.has_shape(self.plan, grad, self.loss_shape, f"like the loss for reduction={self.reduction!r}")

    def counted(self) -> Operand:
        """1 for each token whose label is not ignored, and otherwise 0."""
        counted, scalars = self.scratch(), {"ignore_index": self.ignore_index}
        target, flags = self.target.unsqueezed(), counted.unsqueezed()
        task = MapTask("loss.count_label", target.shape, {"labels": target}, {"counted": flags}, scalars)
        self.plan.map(task, keep_rows=True)
        return counted

    def count(self, counted: Operand, count: Operand | None = None) -> Operand | None:
        """What a mean divides by."""
        return self._total(counted, count) if self.reduction == "mean" else None

    def scratch(self) -> Operand:
        return self.plan.scratch(self.target.shape, self.plan.arithmetic)

    def reduce(self, losses: Operand, count: Operand | None, loss: Operand) -> None:
        """From contiguous losses to their sum, or to their mean, which is NaN for a `count` of 0."""
        total = self._total(losses, None if count else loss)
        if count:
            self.plan.map(MapTask("loss.mean", (), {"total": total, "count": count}, {"y": loss}))

    def run(
        self,
        logits: Operand,
        target: Operand,
        counted: Operand,
        *,
        grad: Operand | None = None,
        count: Operand | None = None,
        loss: Operand | None = None,
        d_logits: Operand | None = None,
    ) -> None:
        """Write each token's loss and its gradient; or, given `grad`, just the gradient times `grad / count`."""
        by_token: Operands = {"labels": target, "counted": counted, "grad": grad, "count": count}
        inputs = {"logits": logits} | {name: operand and operand.unsqueezed() for name, operand in by_token.items()}
        outputs = {"loss": loss and loss.unsqueezed(), "d_logits": d_logits}
        live_tiles = 2 if d_logits and self.scalars["softcap"] is not None else 1
        task = RowTask("loss.cross_entropy", logits.shape, inputs, outputs, self.scalars, (), live_tiles, passes=1)
        run_rows(self.plan, task)

    def _total(self, terms: Operand, total: Operand | None) -> Operand:
        total = total or self.plan.scratch((), terms.dtype)
        if terms.size:
            sum_first_axis(self.plan, terms.view((terms.size,), (terms.dtype.itemsize,)), total)
        else:
            clear(self.plan, total)
        return total


def plan_loss(plan: Plan, *options: Any, logits: Operand, target: Operand) -> None:
    tokens = _checked(plan, options, logits, target)
    loss, counted = tokens.loss_result(), tokens.counted()
    if tokens.reduction == "none":
        tokens.run(logits, target, counted, loss=loss)
    else:
        tokens.run(logits, target, counted, loss=(losses := tokens.scratch()))
        tokens.reduce(losses, tokens.count(counted), loss)


def plan_bwd(plan: Plan, *options: Any, grad: Operand, logits: Operand, target: Operand) -> None:
    tokens = _checked(plan, options, logits, target)
    checks.floats(plan, logits, grad)
    tokens.check_grad(grad)
    d_logits, counted = checks.result_like(plan, logits, in_place=logits), tokens.counted()
    tokens.run(logits, target, counted, grad=grad, count=tokens.count(counted), d_logits=d_logits)


def _checked(plan: Plan, options: tuple[Any, ...], logits: Operand, target: Operand) -> Tokens:
    checks.floats(plan, logits)
    checks.has_rank(plan, logits, 1)
    return Tokens.checked(plan, options, logits, logits.shape[-1], target)
