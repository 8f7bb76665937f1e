"""Gates, `activation(a) * b`, and their gradients. `a` and `b` have one shape and one dtype."""

from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.schema import Gradients, ShapeDtype, Wanted, like, shaped
from nkern.ir.task import MapTask
from nkern.ops import checks
from nkern.ops.activation import choose
from nkern.ops.gradients import with_bwd

__all__ = [
    "gelu_mul",
    "gelu_mul_bwd",
    "relu_mul",
    "relu_mul_bwd",
    "sigmoid_mul",
    "sigmoid_mul_bwd",
    "silu_mul",
    "silu_mul_bwd",
]

Pair = tuple[AnyArray, AnyArray]


def _plan_gate(plan: Plan, function: str, a: Operand, b: Operand) -> None:
    _check(plan, a, b)
    y = checks.result_like(plan, a)
    plan.map(MapTask("activation.gate", a.shape, {"a": a, "b": b}, {"y": y}, {}, (function,)))


def _check(plan: Plan, a: Operand, b: Operand, grad: Operand | None = None) -> None:
    checks.floats(plan, a, grad)
    checks.same_dtype(plan, a, b)
    checks.same_shape(plan, a, b, grad)


def _run_bwd(plan: Plan, function: str, inputs: Operands, d_a: Operand, d_b: Operand, y: Operand | None = None) -> None:
    outputs: Operands = {"d_a": d_a, "d_b": d_b, "y": y}
    plan.map(MapTask("activation.gate_bwd", d_a.shape, inputs, outputs, {}, (function, f"{function}_grad")))


def _gate(name: str, **kinds: type) -> tuple[Op, Op]:
    def forward(plan: Plan, *options: Any, a: Operand, b: Operand) -> None:
        _plan_gate(plan, choose(plan, name, dict(zip(kinds, options)))[0], a, b)

    def backward(plan: Plan, *options: Any, grad: Operand, a: Operand, b: Operand) -> None:
        function, _ = choose(plan, name, dict(zip(kinds, options)))
        _check(plan, a, b, grad)
        d_a, d_b = checks.result_like(plan, a), checks.result_like(plan, b)
        _run_bwd(plan, function, {"grad": grad, "a": a, "b": b}, d_a, d_b)

    return with_bwd(f"{name}_mul", (forward, backward), "a b", kinds, family="gate")


def _mlp_gate(function: str) -> tuple[Op, Op]:
    """A gate as a patched MLP takes it. Without `b`, `a` is a fused projection that holds both, as does its gradient.

    The `_bwd` can also give the gate's result again, which then need not be kept for the next product's gradient.
    """

    def forward(plan: Plan, *, a: Operand, b: Operand | None) -> None:
        _plan_gate(plan, function, *_factors(a, b))

    def backward(plan: Plan, with_result: bool, *, grad: Operand, a: Operand, b: Operand | None) -> None:
        first, second = _factors(a, b)
        _check(plan, first, second, grad)
        d_a, d_b = checks.result_like(plan, a, in_place=False), _result_for(plan, b)
        y = _result_for(plan, first if with_result else None)
        _run_bwd(plan, function, {"grad": grad, "a": first, "b": second}, *_factors(d_a, d_b), y)

    def shape(a: AnyArray, b: AnyArray) -> ShapeDtype:
        return shaped(a, (*a.shape[:-1], a.shape[-1] // 2) if b is None else a.shape)

    def bwd_shapes(grad: AnyArray, a: AnyArray, b: AnyArray, with_result: bool) -> tuple[ShapeDtype | None, ...]:
        return *like("a", "b")(a=a, b=b), shape(a, b) if with_result else None

    def vjp(wanted: Wanted, *given: AnyArray) -> Gradients:
        return bwd.run(given, (False,), None)[:2]

    name, _, form = function.partition("_")
    declare = partial(Op, family="gate", variant=f"{form}_mlp" if form else "mlp")
    bwd = declare(f"{name}_mul_bwd", backward, "grad a b?", {"with_result": bool}, results=3, shapes=bwd_shapes)
    return declare(f"{name}_mul", forward, "a b?", shapes=shape, vjp=vjp, saves="a b"), bwd


def _result_for(plan: Plan, primal: Operand | None) -> Operand | None:
    if not primal:
        plan.no_result("it is not wanted")
    return primal and checks.result_like(plan, primal, in_place=False)


def _factors(a: Operand, b: Operand | None) -> tuple[Operand, Operand]:
    if b:
        return a, b
    last, width = len(a.shape) - 1, a.shape[-1]
    return a.sliced(last, 0, width // 2), a.sliced(last, width // 2, width)


MLP_GATES = {function: _mlp_gate(function) for function in ("silu", "gelu", "gelu_tanh", "relu")}
_SILU_MUL, _SILU_MUL_BWD = _gate("silu")
_GELU_MUL, _GELU_MUL_BWD = _gate("gelu", approximate=str)
_RELU_MUL, _RELU_MUL_BWD = _gate("relu")
_SIGMOID_MUL, _SIGMOID_MUL_BWD = _gate("sigmoid")


def silu_mul(a: AnyArray, b: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`silu(a) * b`, the gate of SwiGLU.

    >>> nk.silu_mul(np.array([-1.0, 2.0]), np.full(2, 3.0)).round(3)
    array([-0.807,  5.285])
    """
    return _SILU_MUL.run((a, b), (), out)


def silu_mul_bwd(grad: AnyArray, a: AnyArray, b: AnyArray, *, out: Pair | None = None) -> Pair:
    """`(d_a, d_b) = (grad * b * silu'(a), grad * silu(a))`.

    >>> np.round(nk.silu_mul_bwd(np.ones(1), np.full(1, 2.0), np.full(1, 3.0)), 3).tolist()
    [[3.272], [1.762]]
    """
    return _SILU_MUL_BWD.run((grad, a, b), (), out)


def gelu_mul(a: AnyArray, b: AnyArray, approximate: str = "none", *, out: AnyArray = None) -> AnyArray:
    """`gelu(a, approximate) * b`, the gate of GeGLU.

    >>> nk.gelu_mul(np.array([-1.0, 2.0]), np.full(2, 3.0)).round(3)
    array([-0.476,  5.863])
    """
    return _GELU_MUL.run((a, b), (approximate,), out)


def gelu_mul_bwd(
    grad: AnyArray, a: AnyArray, b: AnyArray, approximate: str = "none", *, out: Pair | None = None
) -> Pair:
    """`(d_a, d_b) = (grad * b * gelu'(a), grad * gelu(a))`.

    >>> np.round(nk.gelu_mul_bwd(np.ones(1), np.full(1, 2.0), np.full(1, 3.0)), 3).tolist()
    [[3.256], [1.954]]
    """
    return _GELU_MUL_BWD.run((grad, a, b), (approximate,), out)


def relu_mul(a: AnyArray, b: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`relu(a) * b`, the gate of ReGLU.

    >>> nk.relu_mul(np.array([-1.0, 2.0]), np.full(2, 3.0)).round(3)
    array([0., 6.])
    """
    return _RELU_MUL.run((a, b), (), out)


def relu_mul_bwd(grad: AnyArray, a: AnyArray, b: AnyArray, *, out: Pair | None = None) -> Pair:
    """`(d_a, d_b) = (grad * b * relu'(a), grad * relu(a))`.

    >>> np.round(nk.relu_mul_bwd(np.ones(1), np.full(1, 2.0), np.full(1, 3.0)), 3).tolist()
    [[3.0], [2.0]]
    """
    return _RELU_MUL_BWD.run((grad, a, b), (), out)


def sigmoid_mul(a: AnyArray, b: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`sigmoid(a) * b`, the gate of GLU.

    >>> nk.sigmoid_mul(np.array([-1.0, 2.0]), np.full(2, 3.0)).round(3)
    array([0.807, 2.642])
    """
    return _SIGMOID_MUL.run((a, b), (), out)


def sigmoid_mul_bwd(grad: AnyArray, a: AnyArray, b: AnyArray, *, out: Pair | None = None) -> Pair:
    """`(d_a, d_b) = (grad * b * sigmoid'(a), grad * sigmoid(a))`.

    >>> np.round(nk.sigmoid_mul_bwd(np.ones(1), np.full(1, 2.0), np.full(1, 3.0)), 3).tolist()
    [[0.315], [0.881]]
    """
    return _SIGMOID_MUL_BWD.run((grad, a, b), (), out)
