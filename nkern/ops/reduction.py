"""Sums over axes."""

import math
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.core import strides
from nkern.core.dtypes import DType, DTypeLike
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.reduce import clear, reduce_columns, run_rows
from nkern.ir.schema import Axes, ShapeDtype, shaped
from nkern.ir.task import RowTask
from nkern.ops import checks

__all__ = ["sum"]


def _plan_sum(plan: Plan, axis: Any, keepdims: Any, out_dtype: DTypeLike, *, x: Operand) -> None:
    checks.floats(plan, x)
    summed = _axes(plan, x, axis)
    checks.boolean(plan, "keepdims", keepdims)
    shape = tuple(1 if i in summed else size for i, size in enumerate(x.shape) if keepdims or i not in summed)
    y = checks.result_as(plan, x.view(shape, ()), out_dtype, in_place=False)
    sum_axes(plan, x, summed, y)


def sum_axes(plan: Plan, x: Operand, summed: list[int], y: Operand) -> None:
    """`y` may have kept the `summed` axes."""
    kept, keepdims = [axis for axis in range(len(x.shape)) if axis not in summed], len(y.shape) == len(x.shape)
    x = x.permuted(sorted(summed, key=lambda axis: -abs(x.strides[axis])) + kept)
    shape = x.shape[len(summed) :]
    y = y.view(shape, tuple(y.strides[axis] for axis in kept) if keepdims else y.strides)
    if not x.size:
        clear(plan, y)
        return
    sizes, (steps,) = strides.merged(x.shape[: len(summed)], [x.strides[: len(summed)]])
    x = x.view(sizes + shape, steps + x.strides[len(summed) :])
    for left in reversed(range(len(sizes))):
        total = plan.scratch(x.shape[1:], plan.arithmetic) if left else y
        sum_first_axis(plan, x, total)
        x = total


def sum_first_axis(plan: Plan, x: Operand, y: Operand) -> None:
    """Neighbouring threads should read neighbouring elements, whether those meet in one sum or not."""
    pitch = abs(x.strides[0])
    across = min((abs(step) for size, step in zip(x.shape[1:], x.strides[1:]) if size > 1), default=math.inf)
    if across < pitch < (plan.device.max_binding_size or math.inf) / 4:
        reduce_columns(plan, x, y)
    else:
        rows = x.permuted([*range(1, len(x.shape)), 0])
        run_rows(plan, RowTask("movement.row_total", rows.shape, {"x": rows}, {"y": y.unsqueezed()}, passes=1))


def _axes(plan: Plan, x: Operand, axis: Any) -> list[int]:
    if axis is None:
        return list(range(len(x.shape)))
    axes = [checks.axis_of(plan, x, each) for each in axis]
    if len(set(axes)) < len(axes):
        raise ValueError(f"sum: axis is {axis}, expected each axis once")
    return axes


def _summed(x: AnyArray, axis: Axes, keepdims: bool, out_dtype: DTypeLike) -> ShapeDtype:
    axes = range(x.ndim) if axis is None else [each % x.ndim for each in axis]
    shape = tuple(1 if each in axes else size for each, size in enumerate(x.shape) if keepdims or each not in axes)
    return shaped(x, shape, out_dtype)


_SUM = Op(
    "sum", _plan_sum, "x", {"axis": Axes, "keepdims": bool, "out_dtype": DType}, family="reduction", shapes=_summed
)


def sum(
    x: AnyArray,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    *,
    out_dtype: DTypeLike = None,
    out: AnyArray = None,
) -> AnyArray:
    """The sum of `x` over one axis, several or all, added in a fixed order and rounded once.

    With `keepdims` those axes stay, with one entry each. The sum of nothing is 0.

    >>> nk.sum(np.array([[1.0, 2.0], [3.0, 4.0]]), axis=0)
    array([4., 6.])
    """
    axes = axis if axis is None else tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    return _SUM.run((x,), (axes, keepdims, out_dtype), out)
