"""Softmax and its gradient."""

from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.errors import ShapeError
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_rows
from nkern.ir.schema import Gradients, Wanted, like
from nkern.ir.task import RowTask
from nkern.ops import checks
from nkern.ops.gradients import cast, summed_to, widened

__all__ = ["softmax", "softmax_bwd"]


def _axis_last(plan: Plan, x: Operand, axis: Any) -> list[int]:
    """The order of axes that makes `axis` the rows."""
    checks.has_rank(plan, x, 1)
    last = checks.axis_of(plan, x, axis)
    return [*(other for other in range(len(x.shape)) if other != last), last]


def _plan_softmax(plan: Plan, axis: Any, scale: Any, *, x: Operand, mask: Operand | None) -> None:
    checks.floats(plan, x, mask)
    order, scalars = _axis_last(plan, x, axis), {"scale": checks.finite(plan, "scale", scale)}
    if mask and checks.broadcast(plan, x, mask) != x.shape:
        raise ShapeError(f"{plan.op}: mask has shape {mask.shape}, expected one that broadcasts to {x.shape}")
    inputs: Operands = {"x": x, "mask": mask and mask.broadcast(x.shape)}
    task = RowTask("softmax.softmax", x.shape, inputs, {"y": checks.result_like(plan, x)}, scalars, passes=2)
    run_rows(plan, task.changed(lambda operand: operand.permuted(order)))


def _plan_softmax_bwd(plan: Plan, axis: Any, scale: Any, *, grad: Operand, y: Operand) -> None:
    checks.floats(plan, y, grad)
    checks.same_shape(plan, y, grad)
    order, scalars = _axis_last(plan, y, axis), {"scale": checks.finite(plan, "scale", scale)}
    outputs: Operands = {"d_x": checks.result_like(plan, y)}
    task = RowTask("softmax.softmax_bwd", y.shape, {"grad": grad, "y": y}, outputs, scalars, passes=1, live_tiles=2)
    run_rows(plan, task.changed(lambda operand: operand.permuted(order)))


def _softmax_vjp(wanted: Wanted, grad: AnyArray, y: AnyArray, axis: int, scale: float) -> Gradients:
    x, mask = wanted
    d_mask = mask and summed_to(mask, softmax_bwd(grad, cast(y, widened(y.dtype)), axis))
    return x and softmax_bwd(grad, y, axis, scale=scale), d_mask


_op = partial(Op, family="softmax")
_SCALED = {"axis": int, "scale": float}
_SOFTMAX = _op("softmax", _plan_softmax, "x mask?", _SCALED, shapes=like("x"), vjp=_softmax_vjp, saves="0")
_SOFTMAX_BWD = _op("softmax_bwd", _plan_softmax_bwd, "grad y", _SCALED, shapes=like("y"))


def softmax(
    x: AnyArray, axis: int = -1, *, scale: float = 1.0, mask: AnyArray = None, out: AnyArray = None
) -> AnyArray:
    """The softmax of `x * scale + mask` along `axis`.

    The mask is additive and broadcasts to `x`'s shape. An entry of -inf gives 0; a row of only -inf gives NaN.

    >>> nk.softmax(np.array([1.0, 1.0, 5.0]), mask=np.array([0.0, 0.0, -np.inf]))
    array([0.5, 0.5, 0. ])
    """
    return _SOFTMAX.run((x, mask), (axis, scale), out)


def softmax_bwd(grad: AnyArray, y: AnyArray, axis: int = -1, *, scale: float = 1.0, out: AnyArray = None) -> AnyArray:
    """The gradient of `x`, from softmax's result `y`: `scale * y * (grad - sum(grad * y))`.

    >>> nk.softmax_bwd(np.array([1.0, 0.0]), np.array([0.5, 0.5]))
    array([ 0.25, -0.25])
    """
    return _SOFTMAX_BWD.run((grad, y), (axis, scale), out)
