"""The activations and gates."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.reference.base import Array, Curve, wide

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_CUBIC, _GAIN = 0.044715, math.sqrt(2 / math.pi)


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: Array, approximate: str = "none") -> Array:
    return x * (_sigmoid(2 * _GAIN * (x + _CUBIC * x**3)) if approximate == "tanh" else _erfc(-x / math.sqrt(2)) / 2)


def _gelu_slope(x: Array, approximate: str = "none") -> Array:
    if approximate != "tanh":
        return _erfc(-x / math.sqrt(2)) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    u = 2 * _GAIN * (x + _CUBIC * x**3)
    return _sigmoid(u) + x * _sigmoid(u) * _sigmoid(-u) * 2 * _GAIN * (1 + 3 * _CUBIC * x * x)


def _with_limits(curve: Curve, low: float, high: float) -> Curve:
    return lambda x, *a, **k: np.where(x == -np.inf, low, np.where(x == np.inf, high, curve(x, *a, **k)))


def _leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return np.where(x < 0, x * negative_slope if negative_slope else 0.0, x)


def _activation(function: Curve, slope: Curve, flat: Curve | None = None) -> tuple[Curve, Curve]:
    """No gradient gets through where the curve is `flat`, not even an infinite one."""

    def evaluate(curve: Curve, x: Array, *option: Any, **named: Any) -> Array:
        x = wide(x)
        with np.errstate(all="ignore"):
            return np.where(np.isnan(x), np.nan, curve(x, *option, **named))

    def backward(grad: Array, x: Array, *option: Any, **named: Any) -> Array:
        passed = np.where(flat(wide(x), *option, **named), 0, wide(grad)) if flat else wide(grad)
        return passed * evaluate(slope, x, *option, **named)

    return lambda x, *option, **named: evaluate(function, x, *option, **named), backward


def _gate(forward: Curve, backward: Curve) -> tuple[Curve, Callable[..., tuple[Array, Array]]]:
    def gate(a: Array, b: Array, *option: Any, **named: Any) -> Array:
        return forward(a, *option, **named) * wide(b)

    def gate_bwd(grad: Array, a: Array, b: Array, *option: Any, **named: Any) -> tuple[Array, Array]:
        return backward(wide(grad) * wide(b), a, *option, **named), gate(a, grad, *option, **named)

    return gate, gate_bwd


relu, relu_bwd = _activation(lambda x: np.maximum(x, 0), lambda x: x > 0, lambda x: x <= 0)


sigmoid, sigmoid_bwd = _activation(_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x))


tanh, tanh_bwd = _activation(np.tanh, lambda x: np.cosh(x) ** -2)


silu, silu_bwd = _activation(
    _with_limits(lambda x: x * _sigmoid(x), 0, np.inf),
    _with_limits(lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)), 0, 1),
)


squared_relu, squared_relu_bwd = _activation(
    lambda x: np.maximum(x, 0) ** 2, lambda x: 2 * np.maximum(x, 0), lambda x: x <= 0
)


gelu, gelu_bwd = _activation(_with_limits(_gelu, 0, np.inf), _with_limits(_gelu_slope, 0, 1))


leaky_relu, leaky_relu_bwd = _activation(
    _leaky_relu,
    lambda x, negative_slope=0.01: np.where(x < 0, negative_slope, 1),
    lambda x, negative_slope=0.01: (x < 0) & (negative_slope == 0),
)


elu, elu_bwd = _activation(
    lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    lambda x, alpha=1.0: np.where(x > 0, 1, alpha * np.exp(x)),
    lambda x, alpha=1.0: (x <= 0) & (alpha == 0),
)


softplus, softplus_bwd = _activation(lambda x: np.logaddexp(0, x), _sigmoid)


silu_mul, silu_mul_bwd = _gate(silu, silu_bwd)


gelu_mul, gelu_mul_bwd = _gate(gelu, gelu_bwd)


relu_mul, relu_mul_bwd = _gate(relu, relu_bwd)


sigmoid_mul, sigmoid_mul_bwd = _gate(sigmoid, sigmoid_bwd)
