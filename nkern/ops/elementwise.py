"""Arithmetic on pairs of arrays, with NumPy's broadcasting. `a` and `b` have one dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.core import strides
from nkern.core.dtypes import DTypeLike
from nkern.core.scalars import as_float, is_number
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.schema import Gradients, Number, ShapeDtype, Wanted, like, shaped
from nkern.ir.task import MapTask
from nkern.ops import checks
from nkern.ops.gradients import cast, summed_to, unrounded

__all__ = ["add", "blend", "mul"]


def _pair(plan: Plan, kernel: str, a: Operand, b: Operand | None, scalars: dict[str, float]) -> None:
    checks.floats(plan, a)
    checks.same_dtype(plan, a, b)
    shape = checks.broadcast(plan, a, b) if b else a.shape
    y = plan.result(shape, a.dtype, checks.compatible_dtypes(a.dtype))
    plan.map(MapTask(f"elementwise.{kernel}", shape, {"a": a, "b": b}, {"y": y}, scalars))


def _plan_arithmetic(kernel: str, plan: Plan, number: Any = 0.0, *, a: Operand, b: Operand | None = None) -> None:
    _pair(plan, kernel, a, b, {"number": as_float(number)})


def _plan_blend(plan: Plan, alpha: Any, beta: Any, *, a: Operand, b: Operand) -> None:
    scalars = {"alpha": checks.finite(plan, "alpha", alpha), "beta": checks.finite(plan, "beta", beta)}
    _pair(plan, "blend", a, b, scalars)


def _broadcast(a: AnyArray, b: AnyArray, **_: Any) -> ShapeDtype:
    return shaped(a, strides.broadcast(a.shape, b.shape))


def _add_vjp(wanted: Wanted, grad: AnyArray, *_: float) -> Gradients:
    return tuple(primal and summed_to(primal, grad) for primal in wanted)


def _scaled_vjp(wanted: Wanted, grad: AnyArray, *factors: AnyArray | float) -> Gradients:
    """Each array was multiplied by its factor."""

    def scaled(dtype: DTypeLike, factor: AnyArray | float) -> AnyArray:
        return mul(cast(grad, dtype), factor if is_number(factor) else cast(factor, dtype))

    return tuple(
        primal and summed_to(primal, scaled(unrounded(primal, grad.shape), factor))
        for primal, factor in zip(wanted, factors)
    )


def _arithmetic(name: str, vjp: Callable[..., Gradients], saves: str = "") -> tuple[Op, Op]:
    """For two arrays, and for an array and a number."""
    declare = partial(Op, name, partial(_plan_arithmetic, name), family="elementwise", vjp=vjp)
    return declare("a b", shapes=_broadcast, saves=saves), declare(
        "a", {"number": Number}, variant="number", shapes=like("a")
    )


_ADD, _ADD_NUMBER = _arithmetic("add", _add_vjp)
_MUL, _MUL_NUMBER = _arithmetic("mul", _scaled_vjp, saves="b a")
_BLEND = Op(
    "blend",
    _plan_blend,
    "a b",
    {"alpha": float, "beta": float},
    family="elementwise",
    shapes=_broadcast,
    vjp=_scaled_vjp,
)


def add(a: AnyArray, b: AnyArray | float, *, out: AnyArray = None) -> AnyArray:
    """`a + b`, where `b` is an array or a number.

    >>> nk.add(np.zeros((2, 2)), np.array([1.0, 2.0]))
    array([[1., 2.],
           [1., 2.]])
    """
    if type(b) is not type(a) and is_number(b):
        return _ADD_NUMBER.run((a,), (b,), out)
    return _ADD.run((a, b), (), out)


def mul(a: AnyArray, b: AnyArray | float, *, out: AnyArray = None) -> AnyArray:
    """`a * b`, where `b` is an array or a number.

    >>> nk.mul(np.array([1.0, 2.0]), 3)
    array([3., 6.])
    """
    if type(b) is not type(a) and is_number(b):
        return _MUL_NUMBER.run((a,), (b,), out)
    return _MUL.run((a, b), (), out)


def blend(a: AnyArray, b: AnyArray, alpha: float, beta: float, *, out: AnyArray = None) -> AnyArray:
    """`alpha * a + beta * b`, for finite numbers `alpha` and `beta`.

    >>> nk.blend(np.array([0.0, 4.0]), np.array([8.0, 8.0]), 0.75, 0.25)
    array([2., 5.])
    """
    return _BLEND.run((a, b), (alpha, beta), out)
