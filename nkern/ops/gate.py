"""Gates, `activation(a) * b`, and their gradients. `a` and `b` have one shape and one dtype."""

from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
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


def _gate(name: str, **kinds: type) -> tuple[Op, Op]:
    def forward(plan: Plan, *options: Any, a: Operand, b: Operand) -> None:
        function, scalars = choose(plan, name, dict(zip(kinds, options)))
        checks.floats(plan, a)
        checks.same_dtype(plan, a, b)
        checks.same_shape(plan, a, b)
        y = checks.result_like(plan, a)
        plan.map(MapTask("activation.gate", a.shape, {"a": a, "b": b}, {"y": y}, scalars, (function,)))

    def backward(plan: Plan, *options: Any, grad: Operand, a: Operand, b: Operand) -> None:
        function, scalars = choose(plan, name, dict(zip(kinds, options)))
        checks.floats(plan, a, grad)
        checks.same_dtype(plan, a, b)
        checks.same_shape(plan, a, b, grad)
        inputs: Operands = {"grad": grad, "a": a, "b": b}
        outputs: Operands = {"d_a": checks.result_like(plan, a), "d_b": checks.result_like(plan, b)}
        plan.map(MapTask("activation.gate_bwd", a.shape, inputs, outputs, scalars, (function, f"{function}_grad")))

    return with_bwd(f"{name}_mul", (forward, backward), "a b", kinds, family="gate")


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
