"""Softmax, its logarithm, and their gradients."""

from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_rows
from nkern.ir.schema import Gradients, Wanted, like
from nkern.ir.task import RowTask
from nkern.ops import checks
from nkern.ops.gradients import cast, summed_to, widened

__all__ = ["log_softmax", "log_softmax_bwd", "softmax", "softmax_bwd"]


def _along(plan: Plan, axis: Any, x: Operand, task: RowTask) -> None:
    """Run `task` with `axis` of `x` as its rows."""
    checks.has_rank(plan, x, 1)
    last = checks.axis_of(plan, x, axis)
    order = [*(other for other in range(len(x.shape)) if other != last), last]
    run_rows(plan, task.changed(lambda operand: operand.permuted(order)))


def _plan_softmax(plan: Plan, axis: Any, scale: Any, *, x: Operand, mask: Operand | None) -> None:
    checks.floats(plan, x, mask)
    scalars = {"scale": checks.finite(plan, "scale", scale)}
    if mask and not checks.broadcasts_to(mask.shape, x.shape):
        raise checks.misshapen(plan, mask, f"one that broadcasts to {x.shape}")
    inputs: Operands = {"x": x, "mask": mask and mask.broadcast(x.shape)}
    outputs: Operands = {"y": checks.result_like(plan, x)}
    _along(plan, axis, x, RowTask("softmax.softmax", x.shape, inputs, outputs, scalars, passes=2))


def _plan_log_softmax(plan: Plan, axis: Any, *, x: Operand) -> None:
    checks.floats(plan, x)
    outputs: Operands = {"y": checks.result_like(plan, x)}
    _along(plan, axis, x, RowTask("softmax.log_softmax", x.shape, {"x": x}, outputs, passes=2))


def _plan_bwd(plan: Plan, axis: Any, *scale: Any, grad: Operand, y: Operand) -> None:
    checks.floats(plan, y, grad)
    checks.same_shape(plan, y, grad)
    scalars = {"scale": checks.finite(plan, "scale", *scale)} if scale else {}
    inputs: Operands = {"grad": grad, "y": y}
    outputs: Operands = {"d_x": checks.result_like(plan, y)}
    _along(plan, axis, y, RowTask(f"softmax.{plan.op}", y.shape, inputs, outputs, scalars, passes=1, live_tiles=2))


def _softmax_vjp(wanted: Wanted, grad: AnyArray, y: AnyArray, axis: int, scale: float) -> Gradients:
    x, mask = wanted
    d_mask = mask and summed_to(mask, softmax_bwd(grad, cast(y, widened(y.dtype)), axis))
    return x and softmax_bwd(grad, y, axis, scale=scale), d_mask


def _log_softmax_vjp(wanted: Wanted, grad: AnyArray, y: AnyArray, axis: int) -> Gradients:
    return (log_softmax_bwd(grad, y, axis),)


_op = partial(Op, family="softmax")
_AXIS, _SCALED = {"axis": int}, {"axis": int, "scale": float}
_SOFTMAX = _op("softmax", _plan_softmax, "x mask?", _SCALED, shapes=like("x"), vjp=_softmax_vjp, saves="0")
_SOFTMAX_BWD = _op("softmax_bwd", _plan_bwd, "grad y", _SCALED, shapes=like("y"))
_LOG_SOFTMAX = _op("log_softmax", _plan_log_softmax, "x", _AXIS, shapes=like("x"), vjp=_log_softmax_vjp, saves="0")
_LOG_SOFTMAX_BWD = _op("log_softmax_bwd", _plan_bwd, "grad y", _AXIS, shapes=like("y"))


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


def log_softmax(x: AnyArray, axis: int = -1, *, out: AnyArray = None) -> AnyArray:
    """`x - logsumexp(x)` along `axis`. An entry of -inf stays so; a row of only -inf gives NaN.

    >>> nk.log_softmax(np.array([0.0, -1000.0, -np.inf])).tolist()
    [0.0, -1000.0, -inf]
    """
    return _LOG_SOFTMAX.run((x,), (axis,), out)


def log_softmax_bwd(grad: AnyArray, y: AnyArray, axis: int = -1, *, out: AnyArray = None) -> AnyArray:
    """The gradient of `x`, from log_softmax's result `y`: `grad - exp(y) * sum(grad)`.

    >>> nk.log_softmax_bwd(np.array([1.0, 0.0]), np.log([0.5, 0.5])).round(3)
    array([ 0.5, -0.5])
    """
    return _LOG_SOFTMAX_BWD.run((grad, y), (axis,), out)
