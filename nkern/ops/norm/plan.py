"""Checks and tasks for the norms. Every one of them runs on the RMS or the layer norm kernels."""

import math
from dataclasses import replace
from typing import Any

from nkern.core.dtypes import FLOAT32, DTypeLike, arithmetic
from nkern.core.strides import Shape
from nkern.errors import ShapeError
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import reduce_columns, run_rows
from nkern.ir.task import RowTask
from nkern.ops import checks
from nkern.ops.reduction import sum_first_axis

Maybe = Operand | None

_STATISTICS = ("means", "drifts", "scales")
_MANY_IMAGES, _MANY_GROUPS = 32, 256


def rms_norm(
    plan: Plan,
    eps: Any,
    weight_offset: Any,
    out_dtype: DTypeLike,
    *,
    x: Operand,
    weight: Maybe,
    residual: Maybe = None,
    keep_sum: bool = False,
) -> None:
    scalars = _eps(plan, eps) | _offset(plan, weight, weight_offset)
    inputs = {"x": x, "residual": residual} | _parameters(plan, x, -1, weight=weight)
    outputs = _forward_results(plan, x, residual, out_dtype, keep_sum)
    run_rows(plan, RowTask("norm.rms_norm", x.shape, inputs, outputs, scalars, passes=1))


def layer_norm(
    plan: Plan, eps: Any, out_dtype: DTypeLike, *, x: Operand, weight: Maybe, bias: Maybe, residual: Maybe = None
) -> None:
    scalars = _eps(plan, eps)
    inputs = {"x": x, "residual": residual} | _parameters(plan, x, -1, weight=weight, bias=bias)
    outputs = _forward_results(plan, x, residual, out_dtype, keep_sum=residual is not None)
    run_rows(plan, RowTask("norm.layer_norm", x.shape, inputs, outputs, scalars, passes=2))


def group_norm(
    axis: int, plan: Plan, num_groups: Any, eps: Any, out_dtype: DTypeLike, *, x: Operand, weight: Maybe, bias: Maybe
) -> None:
    """The channels are along `axis`."""
    groups, scalars = _groups(plan, x, axis, num_groups), _eps(plan, eps)
    parameters = _parameters(plan, x, axis, weight=weight, bias=bias)
    y = _as_rows(_grouped(plan, checks.result_as(plan, x, out_dtype), axis, groups, written=True))
    x = _grouped(plan, x, axis, groups)
    inputs: Operands = {"x": _as_rows(x), "residual": None}
    inputs |= {name: _spread(parameter, x.shape) for name, parameter in parameters.items()}
    run_rows(plan, RowTask("norm.layer_norm", y.shape, inputs, {"y": y, "pre_norm": None}, scalars, passes=2))


def rms_norm_bwd(
    plan: Plan,
    eps: Any,
    weight_offset: Any,
    *,
    grad: Operand,
    weight: Maybe,
    grad_pre_norm: Maybe = None,
    **primal: Any,
) -> None:
    """`primal` is the norm's input, as `x` or as `pre_norm`."""
    (x,) = primal.values()
    scalars = _eps(plan, eps) | _offset(plan, weight, weight_offset)
    inputs = _gradients(plan, x, grad, grad_pre_norm) | _parameters(plan, x, -1, weight=weight)
    d_x, sums = checks.result_like(plan, x), _parameter_results(plan, weight=weight)
    run_rows(
        plan, RowTask("norm.rms_norm_bwd", x.shape, inputs, {"d_x": d_x}, scalars, passes=1, live_tiles=2, sums=sums)
    )


def layer_norm_bwd(
    plan: Plan, eps: Any, *, grad: Operand, weight: Maybe, bias: Maybe, grad_pre_norm: Maybe = None, **primal: Any
) -> None:
    """`primal` is the norm's input, as `x` or as `pre_norm`."""
    (x,) = primal.values()
    scalars, parameters = _eps(plan, eps), _parameters(plan, x, -1, weight=weight, bias=bias)
    inputs = _gradients(plan, x, grad, grad_pre_norm) | {"weight": parameters["weight"]}
    outputs: Operands = {"d_x": checks.result_like(plan, x)} | dict.fromkeys(_STATISTICS)
    sums = _parameter_results(plan, weight=weight, bias=bias)
    run_rows(plan, RowTask("norm.layer_norm_bwd", x.shape, inputs, outputs, scalars, passes=2, live_tiles=2, sums=sums))


def group_norm_bwd(
    axis: int, plan: Plan, num_groups: Any, eps: Any, *, grad: Operand, x: Operand, weight: Maybe, bias: Maybe
) -> None:
    groups, scalars = _groups(plan, x, axis, num_groups), _eps(plan, eps)
    parameters = _parameters(plan, x, axis, weight=weight, bias=bias)
    _gradients(plan, x, grad, None)
    grouped = {"grad": _grouped(plan, grad, axis, groups), "x": _grouped(plan, x, axis, groups)}
    shape, real = grouped["x"].shape, arithmetic(x.dtype)
    pixels = shape[-1]
    # Sums for each pixel would be a large share of a few images, and leave few threads any work.
    # A second kernel then reads grad and x again.
    few = x.shape[0] < _MANY_IMAGES or x.shape[0] * groups < _MANY_GROUPS or not x.size
    too_long = 2 * x.shape[axis] * pixels * real.itemsize > (plan.device.max_binding_size or math.inf)
    slow = not (plan.device.sums_folded_rows or grouped["x"].flattened(2))
    second_pass = bool(weight or bias) and pixels != 1 and (few or too_long or slow)
    d_x = _as_rows(_grouped(plan, checks.result_like(plan, x, in_place=not second_pass), axis, groups, written=True))
    sums = _parameter_results(plan, weight=weight, bias=bias)
    inputs: Operands = {name: _as_rows(operand) for name, operand in grouped.items()}
    inputs |= {"grad_pre_norm": None, "weight": _spread(parameters["weight"], shape)}
    statistics = {name: plan.scratch((x.shape[0], groups, 1), real) if second_pass else None for name in _STATISTICS}
    task = RowTask("norm.layer_norm_bwd", d_x.shape, inputs, {"d_x": d_x} | statistics, scalars, passes=2, live_tiles=2)
    if second_pass:
        run_rows(plan, replace(task, sums=dict.fromkeys(sums)))
        by_group = {name: each and each.unsqueezed() for name, each in statistics.items()}
        _sum_channels(plan, shape, grouped | by_group, sums)
    elif not (weight or bias):
        run_rows(plan, replace(task, sums=sums))
    elif pixels == 1:
        run_rows(plan, replace(task, sums=sums, period=groups))
    else:
        _sum_pixels(plan, replace(task, sums=sums, period=groups), pixels)


def _sum_pixels(plan: Plan, task: RowTask, pixels: int) -> None:
    """Run `task` with a sum for each pixel of each channel, and then add up each channel's."""
    each = {name: total and plan.scratch((total.size * pixels,), task.arithmetic) for name, total in task.sums.items()}
    run_rows(plan, replace(task, sums=each))
    for part, total in zip(each.values(), task.sums.values()):
        if part and total:
            sum_first_axis(plan, part.split(0, total.size, pixels).permuted([1, 0]), total)


def _sum_channels(plan: Plan, shape: Shape, inputs: Operands, sums: Operands) -> None:
    """Sum each image's channels as rows, and then sum over the images."""
    batch, groups, channels, pixels = shape
    each = {name: plan.scratch((batch if pixels else 0, groups * channels), plan.arithmetic) for name in sums}
    outputs: Operands = {name: part.split(1, groups, channels).unsqueezed() for name, part in each.items()}
    run_rows(plan, RowTask("norm.channel_sums", shape, inputs, outputs, passes=1, live_tiles=2))
    for name, total in sums.items():
        if total:
            reduce_columns(plan, each[name], total)


def _eps(plan: Plan, eps: Any) -> dict[str, float]:
    return {"eps": checks.finite(plan, "eps", eps, least=0)}


def _offset(plan: Plan, weight: Maybe, weight_offset: Any) -> dict[str, float]:
    offset = checks.finite(plan, "weight_offset", weight_offset)
    return {"weight_offset": offset if weight else 0.0}


def _parameters(plan: Plan, x: Operand, axis: int, **parameters: Maybe) -> Operands:
    """Check `x`, and that each weight or bias has one entry for each place along `axis`."""
    checks.floats(plan, x, *parameters.values())
    checks.has_rank(plan, x, 1)
    for parameter in parameters.values():
        checks.has_shape(plan, parameter, (x.shape[axis],), f"for {x.name} of shape {x.shape}")
    return {name: parameter and replace(parameter, parameter=True) for name, parameter in parameters.items()}


def _forward_results(plan: Plan, x: Operand, residual: Maybe, out_dtype: DTypeLike, keep_sum: bool) -> Operands:
    checks.floats(plan, x, residual)
    checks.same_shape(plan, x, residual)
    y = checks.result_as(plan, x, out_dtype)
    checks.has_dtype(plan, residual, (x.dtype, y.dtype, FLOAT32))
    if not (residual and keep_sum):
        return {"y": y, "pre_norm": None}
    # It may be written before the weight is read, and only a single row could lie just where the weight does.
    pre_norm = plan.result(x.shape, residual.dtype, (residual.dtype,), in_place=len(x.shape) > 1, origin="residual")
    return {"y": y, "pre_norm": pre_norm}


def _gradients(plan: Plan, x: Operand, grad: Operand, grad_pre_norm: Maybe) -> Operands:
    checks.floats(plan, x, grad, grad_pre_norm)
    checks.same_shape(plan, x, grad, grad_pre_norm)
    return {"grad": grad, "x": x, "grad_pre_norm": grad_pre_norm}


def _parameter_results(plan: Plan, **parameters: Maybe) -> Operands:
    results: Operands = {}
    for name, parameter in parameters.items():
        results[f"d_{name}"] = parameter and checks.result_like(plan, parameter)
        if not parameter:
            plan.no_result(f"there is no {name}")
    return results


def _groups(plan: Plan, x: Operand, axis: int, num_groups: Any) -> int:
    checks.has_rank(plan, x, 2)
    groups = checks.integer(plan, "num_groups", num_groups)
    if groups < 1:
        raise ValueError(f"{plan.op}: num_groups is {groups}, expected at least 1")
    if x.shape[axis] % groups:
        raise ShapeError(f"{plan.op}: num_groups is {groups}, expected a divisor of x's {x.shape[axis]} channels")
    return groups


def _grouped(plan: Plan, operand: Operand, axis: int, groups: int, *, written: bool = False) -> Operand:
    """As (N, groups, channels, pixels), through a copy unless a group is a row or can be folded into one."""
    if axis == -1:
        last = len(operand.shape) - 1
        operand = operand.permuted([0, last, *range(1, last)])
    found = operand.split(1, groups, operand.shape[1] // groups).flattened(3)
    if found and (found.flattened(2) or _is_channels_last(found)):
        return found
    return _grouped(plan, plan.contiguous_output(operand) if written else plan.contiguous_input(operand), 1, groups)


def _is_channels_last(grouped: Operand) -> bool:
    return grouped.strides[2] == grouped.dtype.itemsize and grouped.strides[3] != 0


def _as_rows(grouped: Operand) -> Operand:
    return grouped.flattened(2) or grouped.folded()


def _spread(parameter: Maybe, grouped: Shape) -> Maybe:
    """A per-channel parameter as an operand of the groups' rows."""
    _, groups, channels, pixels = grouped
    return parameter and replace(parameter.split(0, groups, channels), shape=(groups, channels * pixels), repeat=pixels)
