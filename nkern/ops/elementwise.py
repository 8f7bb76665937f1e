"""Arithmetic on pairs of arrays, with NumPy's broadcasting. `a` and `b` have one dtype."""

from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.ops import checks


def _pair(plan: Plan, kernel: str, a: Operand, b: Operand | None, scalars: dict[str, float]) -> None:
    checks.floats(plan, a)
    checks.same_dtype(plan, a, b)
    shape = checks.broadcast(plan, a, b) if b else a.shape
    y = plan.result(shape, a.dtype, checks.compatible_dtypes(a.dtype))
    plan.map(MapTask(f"elementwise.{kernel}", shape, {"a": a, "b": b}, {"y": y}, scalars))


def _plan_arithmetic(kernel: str, plan: Plan, number: str = "0", *, a: Operand, b: Operand | None = None) -> None:
    _pair(plan, kernel, a, b, {"number": float.fromhex(number)})


def _plan_blend(plan: Plan, alpha: Any, beta: Any, *, a: Operand, b: Operand) -> None:
    scalars = {"alpha": checks.finite(plan, "alpha", alpha), "beta": checks.finite(plan, "beta", beta)}
    _pair(plan, "blend", a, b, scalars)


def _ops(name: str) -> tuple[Op, Op]:
    planner = partial(_plan_arithmetic, name)
    return Op(name, planner, "a b"), Op(name, planner, "a", variant="number")


_ADD, _ADD_NUMBER = _ops("add")
_MUL, _MUL_NUMBER = _ops("mul")
_BLEND = Op("blend", _plan_blend, "a b")


def add(a: AnyArray, b: AnyArray | float, *, out: AnyArray = None) -> AnyArray:
    """`a + b`, where `b` is an array or a number.

    >>> nk.add(np.zeros((2, 2)), np.array([1.0, 2.0]))
    array([[1., 2.],
           [1., 2.]])
    """
    if type(b) is not type(a) and checks.is_number(b):
        return _ADD_NUMBER.run((a,), (_spelled(b),), out)
    return _ADD.run((a, b), (), out)


def mul(a: AnyArray, b: AnyArray | float, *, out: AnyArray = None) -> AnyArray:
    """`a * b`, where `b` is an array or a number.

    >>> nk.mul(np.array([1.0, 2.0]), 3)
    array([3., 6.])
    """
    if type(b) is not type(a) and checks.is_number(b):
        return _MUL_NUMBER.run((a,), (_spelled(b),), out)
    return _MUL.run((a, b), (), out)


def blend(a: AnyArray, b: AnyArray, alpha: float, beta: float, *, out: AnyArray = None) -> AnyArray:
    """`alpha * a + beta * b`, for finite numbers `alpha` and `beta`.

    >>> nk.blend(np.array([0.0, 4.0]), np.array([8.0, 8.0]), 0.75, 0.25)
    array([2., 5.])
    """
    return _BLEND.run((a, b), (alpha, beta), out)


def _spelled(number: Any) -> str:
    """As part of a key, a float would confuse -0.0 with 0.0 and never find a NaN again."""
    return checks.as_float(number).hex()
