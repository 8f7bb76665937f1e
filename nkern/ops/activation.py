"""Activations and their gradients. At +-inf each function and its derivative take their limits."""

from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.ops import checks
from nkern.ops.gradients import with_bwd

__all__ = [
    "elu",
    "elu_bwd",
    "gelu",
    "gelu_bwd",
    "leaky_relu",
    "leaky_relu_bwd",
    "relu",
    "relu_bwd",
    "sigmoid",
    "sigmoid_bwd",
    "silu",
    "silu_bwd",
    "softplus",
    "softplus_bwd",
    "squared_relu",
    "squared_relu_bwd",
    "tanh",
    "tanh_bwd",
]

EPILOGUES: dict[str, tuple[Op, tuple[Any, ...]]] = {}
"""The activations that `linear` takes, by the kernels' names: each one's `_bwd` op, and its options."""


def choose(plan: Plan, name: str, options: dict[str, Any]) -> tuple[str, dict[str, float]]:
    """The kernels' name for an activation, and its scalars."""
    if name != "gelu":
        return name, {"parameter": checks.finite(plan, *options.popitem())} if options else {}
    approximate = checks.one_of(plan, "approximate", options["approximate"], ("none", "tanh"))
    return "gelu_tanh" if approximate == "tanh" else "gelu", {}


def _activation(name: str, **kinds: type) -> tuple[Op, Op]:
    """The ops for `name` and `name_grad` of each target's kernels/activation."""

    def forward(plan: Plan, *options: Any, x: Operand) -> None:
        function, scalars = choose(plan, name, dict(zip(kinds, options)))
        checks.floats(plan, x)
        y = checks.result_like(plan, x)
        plan.map(MapTask("activation.activate", x.shape, {"x": x}, {"y": y}, scalars, (function,)))

    def backward(plan: Plan, *options: Any, grad: Operand, x: Operand) -> None:
        function, scalars = choose(plan, name, dict(zip(kinds, options)))
        checks.floats(plan, x, grad)
        checks.same_shape(plan, x, grad)
        inputs: Operands = {"grad": grad, "x": x}
        d_x = checks.result_like(plan, x)
        plan.map(MapTask("activation.activate_bwd", x.shape, inputs, {"d_x": d_x}, scalars, (f"{function}_grad",)))

    op, bwd = with_bwd(name, (forward, backward), "x", kinds, family="activation")
    if not kinds:
        EPILOGUES[name] = bwd, ()
    return op, bwd


_RELU, _RELU_BWD = _activation("relu")
_SIGMOID, _SIGMOID_BWD = _activation("sigmoid")
_TANH, _TANH_BWD = _activation("tanh")
_SILU, _SILU_BWD = _activation("silu")
_SQUARED_RELU, _SQUARED_RELU_BWD = _activation("squared_relu")
_GELU, _GELU_BWD = _activation("gelu", approximate=str)
EPILOGUES |= {"gelu": (_GELU_BWD, ("none",)), "gelu_tanh": (_GELU_BWD, ("tanh",))}
_LEAKY_RELU, _LEAKY_RELU_BWD = _activation("leaky_relu", negative_slope=float)
_ELU, _ELU_BWD = _activation("elu", alpha=float)
_SOFTPLUS, _SOFTPLUS_BWD = _activation("softplus")


def relu(x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`max(x, 0)`.

    >>> nk.relu(np.array([-1.0, 2.0])).round(3)
    array([0., 2.])
    """
    return _RELU.run((x,), (), out)


def relu_bwd(grad: AnyArray, x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`grad` where `x > 0`, and 0 elsewhere, even for a `grad` that is infinite or NaN.

    >>> nk.relu_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0., 1.])
    """
    return _RELU_BWD.run((grad, x), (), out)


def sigmoid(x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`1 / (1 + exp(-x))`.

    >>> nk.sigmoid(np.array([-1.0, 2.0])).round(3)
    array([0.269, 0.881])
    """
    return _SIGMOID.run((x,), (), out)


def sigmoid_bwd(grad: AnyArray, x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`grad * sigmoid'(x)`.

    >>> nk.sigmoid_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0.197, 0.105])
    """
    return _SIGMOID_BWD.run((grad, x), (), out)


def tanh(x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """The hyperbolic tangent.

    >>> nk.tanh(np.array([-1.0, 2.0])).round(3)
    array([-0.762,  0.964])
    """
    return _TANH.run((x,), (), out)


def tanh_bwd(grad: AnyArray, x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`grad * tanh'(x)`.

    >>> nk.tanh_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0.42 , 0.071])
    """
    return _TANH_BWD.run((grad, x), (), out)


def silu(x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`x * sigmoid(x)`.

    >>> nk.silu(np.array([-1.0, 2.0])).round(3)
    array([-0.269,  1.762])
    """
    return _SILU.run((x,), (), out)


def silu_bwd(grad: AnyArray, x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`grad * silu'(x)`.

    >>> nk.silu_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0.072, 1.091])
    """
    return _SILU_BWD.run((grad, x), (), out)


def squared_relu(x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`max(x, 0) ** 2`.

    >>> nk.squared_relu(np.array([-1.0, 2.0])).round(3)
    array([0., 4.])
    """
    return _SQUARED_RELU.run((x,), (), out)


def squared_relu_bwd(grad: AnyArray, x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`grad * squared_relu'(x)`.

    >>> nk.squared_relu_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0., 4.])
    """
    return _SQUARED_RELU_BWD.run((grad, x), (), out)


def gelu(x: AnyArray, approximate: str = "none", *, out: AnyArray = None) -> AnyArray:
    """`x * Phi(x)`, where Phi is the normal distribution function.

    With `approximate="tanh"`: `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`.

    >>> nk.gelu(np.array([-1.0, 2.0])).round(3)
    array([-0.159,  1.954])
    """
    return _GELU.run((x,), (approximate,), out)


def gelu_bwd(grad: AnyArray, x: AnyArray, approximate: str = "none", *, out: AnyArray = None) -> AnyArray:
    """`grad * gelu'(x)`.

    >>> nk.gelu_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([-0.083,  1.085])
    """
    return _GELU_BWD.run((grad, x), (approximate,), out)


def leaky_relu(x: AnyArray, negative_slope: float = 0.01, *, out: AnyArray = None) -> AnyArray:
    """`x * negative_slope` where `x < 0`, and `x` elsewhere. Any finite slope will do, above 1 too.

    >>> nk.leaky_relu(np.array([-1.0, 2.0])).round(3)
    array([-0.01,  2.  ])
    """
    return _LEAKY_RELU.run((x,), (negative_slope,), out)


def leaky_relu_bwd(grad: AnyArray, x: AnyArray, negative_slope: float = 0.01, *, out: AnyArray = None) -> AnyArray:
    """`grad * leaky_relu'(x)`. The derivative at 0 is 1; PyTorch takes the slope there.

    >>> nk.leaky_relu_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0.01, 1.  ])
    """
    return _LEAKY_RELU_BWD.run((grad, x), (negative_slope,), out)


def elu(x: AnyArray, alpha: float = 1.0, *, out: AnyArray = None) -> AnyArray:
    """`alpha * expm1(x)` where `x <= 0`, and `x` elsewhere.

    >>> nk.elu(np.array([-1.0, 2.0])).round(3)
    array([-0.632,  2.   ])
    """
    return _ELU.run((x,), (alpha,), out)


def elu_bwd(grad: AnyArray, x: AnyArray, alpha: float = 1.0, *, out: AnyArray = None) -> AnyArray:
    """`grad * elu'(x)`.

    >>> nk.elu_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0.368, 1.   ])
    """
    return _ELU_BWD.run((grad, x), (alpha,), out)


def softplus(x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`log(1 + exp(x))`, with no overflow.

    >>> nk.softplus(np.array([-1.0, 1000.0])).round(3).tolist()
    [0.313, 1000.0]
    """
    return _SOFTPLUS.run((x,), (), out)


def softplus_bwd(grad: AnyArray, x: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`grad * sigmoid(x)`.

    >>> nk.softplus_bwd(np.ones(2), np.array([-1.0, 2.0])).round(3)
    array([0.269, 0.881])
    """
    return _SOFTPLUS_BWD.run((grad, x), (), out)
