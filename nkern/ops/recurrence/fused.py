"""Steps of the RWKV models that would otherwise take several launches. None is public.

Arrays that belong together come as one stack, because a WebGPU kernel may bind only eight.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_rows
from nkern.ir.scan import LARGEST_HEAD
from nkern.ir.task import MapTask, RowTask
from nkern.ops import checks


def _stacked(stack: Operand, axis: int = 1) -> Operand:
    return replace(stack.stepping(axis), parameter=axis == 0)


def _check_heads(plan: Plan, x: Operand, parameters: Operand, count: int, *stacks: tuple[Operand, int]) -> None:
    if len(x.shape) != 3 or x.shape[2] > LARGEST_HEAD:
        raise checks.misshapen(plan, x, f"(T, H, N) with N at most {LARGEST_HEAD}")
    reason = f"for {x.name} of shape {x.shape}"
    checks.has_shape(plan, parameters, (count, *x.shape[1:]), reason)
    for stack, depth in stacks:
        checks.has_shape(plan, stack, (x.shape[0], depth, *x.shape[1:]), reason)


def _plan_negative_exp(plan: Plan, *, x: Operand) -> None:
    checks.floats(plan, x)
    plan.map(MapTask("rwkv.negative_exp", x.shape, {"x": x}, {"y": checks.result_like(plan, x)}))


def _plan_activations(plan: Plan, *, x: Operand) -> None:
    checks.floats(plan, x)
    if len(x.shape) != 3 or x.shape[1] != 4:
        raise checks.misshapen(plan, x, "(T, 4, R)")
    y = _stacked(checks.result_like(plan, x))
    plan.map(MapTask("rwkv.v7_activations", y.shape, {"x": _stacked(x)}, {"y": y}), keep_rows=True)


def _plan_inputs(plan: Plan, *, rkv: Operand, adapted: Operand, first_v: Operand, parameters: Operand) -> None:
    checks.floats(plan, rkv, adapted, first_v, parameters)
    _check_heads(plan, first_v, parameters, 5, (rkv, 3), (adapted, 4))
    kvab = plan.result(adapted.shape, rkv.dtype, (rkv.dtype,))
    log_decay = plan.result(first_v.shape, plan.arithmetic, (plan.arithmetic,))
    inputs: Operands = {"rkv": _stacked(rkv), "adapted": _stacked(adapted), "first_v": first_v}
    inputs["parameters"] = _stacked(parameters, 0)
    run_rows(
        plan,
        RowTask("rwkv.v7_inputs", first_v.shape, inputs, {"kvab": _stacked(kvab), "log_decay": log_decay}, passes=1),
    )


def _plan_output(
    plan: Plan, eps: Any, *, x: Operand, r: Operand, kvab: Operand, gate: Operand, parameters: Operand
) -> None:
    checks.floats(plan, x, r, kvab, gate, parameters)
    checks.same_shape(plan, x, r, gate)
    _check_heads(plan, x, parameters, 3, (kvab, 4))
    scalars = {"eps": checks.finite(plan, "eps", eps, least=0)}
    inputs: Operands = {"x": x, "r": r, "kvab": _stacked(kvab), "gate": gate, "parameters": _stacked(parameters, 0)}
    run_rows(plan, RowTask("rwkv.v7_output", x.shape, inputs, {"y": checks.result_like(plan, r)}, scalars, passes=2))


_op = partial(Op, family="rwkv")
_NEGATIVE_EXP = _op("negative_exp", _plan_negative_exp, "x")
_ACTIVATIONS = _op("v7_activations", _plan_activations, "x")
_INPUTS = _op("v7_inputs", _plan_inputs, "rkv adapted first_v parameters", results=2)
_OUTPUT = _op("v7_output", _plan_output, "x r kvab gate parameters", {"eps": float})


def negative_exp(x: AnyArray) -> AnyArray:
    """`-exp(x)`: RWKV-6's `log_decay`."""
    return _NEGATIVE_EXP.run((x,), (), None)


def v7_activations(x: AnyArray) -> AnyArray:
    """The middle of RWKV-7's four low-rank adapters: (T, 4, R), from `v, w, a, g` to `v, tanh(w), a, sigmoid(g)`."""
    return _ACTIVATIONS.run((x,), (), None)


def v7_inputs(rkv: AnyArray, adapted: AnyArray, first_v: AnyArray, parameters: AnyArray) -> tuple[AnyArray, AnyArray]:
    """What `time_mix_v7` takes: `k, v, a, b` as (T, 4, H, N), and a float32 `log_decay`.

    `rkv` is (T, 3, H, N). `adapted` is (T, 4, H, N): the adapters' results `dv, dw, da, g`. `first_v` is the first
    layer's `v`. `parameters` is (5, H, N): `v0, w0, a0, k_k, k_a`.

        rate = sigmoid(a0 + da);  unit = k * k_k, over its head's length;  log_decay = -sigmoid(w0 + dw) / sqrt(e)
        k * (1 + (rate - 1) * k_a),  v + (first_v - v) * sigmoid(v0 + dv),  -unit,  unit * rate
    """
    return _INPUTS.run((rkv, adapted, first_v, parameters), (), None)


def v7_output(x: AnyArray, r: AnyArray, kvab: AnyArray, gate: AnyArray, parameters: AnyArray, eps: float) -> AnyArray:
    """`(layer_norm(x) * weight + bias + sum(r * k * r_k) * v) * gate` over each head of (T, H, N), in `r`'s dtype.

    `kvab` is from `v7_inputs`, and `parameters` is (3, H, N): `weight, bias, r_k`.
    """
    return _OUTPUT.run((x, r, kvab, gate, parameters), (eps,), None)
