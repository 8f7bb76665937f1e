"""The activations, norms, softmax and element-wise ops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray
Maybe = np.ndarray | None
Curve = Callable[..., Array]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_CUBIC, _GAIN = 0.044715, math.sqrt(2 / math.pi)


def wide(x: Any) -> Array:
    return np.asarray(x).astype(np.float64)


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

silu_mul, silu_mul_bwd = _gate(silu, silu_bwd)
gelu_mul, gelu_mul_bwd = _gate(gelu, gelu_bwd)
relu_mul, relu_mul_bwd = _gate(relu, relu_bwd)
sigmoid_mul, sigmoid_mul_bwd = _gate(sigmoid, sigmoid_bwd)


def _mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def _normed(x: Array, eps: float, centre: bool) -> tuple[Array, Array]:
    """The normalised rows, and the factor that scaled each."""
    x = wide(x)
    for _ in range(2 * centre):  # The second time takes off what rounding left of a large mean.
        x = x - _mean(x)
    scale = 1 / np.sqrt(_mean(x * x) + eps)
    return x * scale, scale


def _normed_bwd(grad: Array, x: Array, eps: float, centre: bool) -> Array:
    normed, scale = _normed(x, eps, centre)
    return (grad - (_mean(grad) if centre else 0) - normed * _mean(grad * normed)) * scale


def wide_or(array: Maybe, default: float, offset: float = 0.0) -> Any:
    return default if array is None else wide(array) + offset


def _sum_to(parameter: Maybe, terms: Array, axis: int = -1) -> Maybe:
    others = tuple(other for other in range(terms.ndim) if other != axis % terms.ndim)
    return None if parameter is None else terms.sum(others)


def _rounded_sum(x: Array, residual: Array) -> Array:
    """Added in the arithmetic's precision and then stored, as the contract says."""
    working = np.float64 if residual.dtype == np.float64 else np.float32
    return wide((wide(x) + wide(residual)).astype(working).astype(residual.dtype))


def rms_norm(x: Array, weight: Maybe = None, eps: float = 1e-5, *, weight_offset: float = 0.0) -> Array:
    return _normed(x, eps, centre=False)[0] * wide_or(weight, 1, weight_offset)


def rms_norm_residual(x: Array, residual: Array, *rest: Any, **named: Any) -> Array:
    return rms_norm(_rounded_sum(x, residual), *rest, **named)


def fused_add_rms_norm(x: Array, residual: Array, *rest: Any, **named: Any) -> tuple[Array, Array]:
    return rms_norm_residual(x, residual, *rest, **named), _rounded_sum(x, residual)


def layer_norm(x: Array, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5) -> Array:
    return _normed(x, eps, centre=True)[0] * wide_or(weight, 1) + wide_or(bias, 0)


def fused_add_layer_norm(x: Array, residual: Array, *rest: Any, **named: Any) -> tuple[Array, Array]:
    return layer_norm(_rounded_sum(x, residual), *rest, **named), _rounded_sum(x, residual)


def _by_group(x: Array, num_groups: int) -> Array:
    return x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)


def _by_channel(parameter: Maybe, default: float, x: Array) -> Any:
    return np.reshape(wide_or(parameter, default), (-1,) + (1,) * (x.ndim - 2))


def group_norm(x: Array, num_groups: int, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5) -> Array:
    normed = layer_norm(_by_group(x, num_groups), eps=eps).reshape(x.shape)
    return normed * _by_channel(weight, 1, x) + _by_channel(bias, 0, x)


def rms_norm_bwd(
    grad: Array, x: Array, weight: Maybe = None, eps: float = 1e-5, *, weight_offset: float = 0.0
) -> tuple[Array, Maybe]:
    d_x = _normed_bwd(wide(grad) * wide_or(weight, 1, weight_offset), x, eps, centre=False)
    return d_x, _sum_to(weight, wide(grad) * rms_norm(x, eps=eps))


def layer_norm_bwd(
    grad: Array, x: Array, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> tuple[Array, Maybe, Maybe]:
    d_x = _normed_bwd(wide(grad) * wide_or(weight, 1), x, eps, centre=True)
    return d_x, _sum_to(weight, wide(grad) * layer_norm(x, eps=eps)), _sum_to(bias, wide(grad))


def _after_add(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def fused(grad: Array, pre_norm: Array, *rest: Any, grad_pre_norm: Maybe = None, **named: Any) -> tuple[Any, ...]:
        d_input, *parameters = backward(grad, pre_norm, *rest, **named)
        return d_input + wide_or(grad_pre_norm, 0), *parameters

    return fused


fused_add_rms_norm_bwd, fused_add_layer_norm_bwd = _after_add(rms_norm_bwd), _after_add(layer_norm_bwd)


def group_norm_bwd(
    grad: Array, x: Array, num_groups: int, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> tuple[Array, Maybe, Maybe]:
    weighted = _by_group(wide(grad) * _by_channel(weight, 1, x), num_groups)
    d_x = _normed_bwd(weighted, _by_group(x, num_groups), eps, centre=True).reshape(x.shape)
    return d_x, _sum_to(weight, wide(grad) * group_norm(x, num_groups, eps=eps), 1), _sum_to(bias, wide(grad), 1)


def softmax(x: Array, axis: int = -1, *, scale: float = 1.0, mask: Maybe = None) -> Array:
    logits = wide(x) * scale + wide_or(mask, 0)
    masses = np.exp(logits - logits.max(axis, keepdims=True, initial=-np.inf))
    return masses / masses.sum(axis, keepdims=True)


def softmax_bwd(grad: Array, y: Array, axis: int = -1, *, scale: float = 1.0) -> Array:
    grad, y = wide(grad), wide(y)
    return scale * y * (grad - (grad * y).sum(axis, keepdims=True))


def add(a: Array, b: Array | float) -> Array:
    return wide(a) + wide(b)


def mul(a: Array, b: Array | float) -> Array:
    return wide(a) * wide(b)


def blend(a: Array, b: Array, alpha: float, beta: float) -> Array:
    return alpha * wide(a) + beta * wide(b)


def sum(x: Array, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Array:
    return np.asarray(wide(x).sum(axis, keepdims=keepdims))


def copy(x: Array) -> Array:
    return wide(x)


def take(table: Array, indices: Any) -> Array:
    return wide(table[np.asarray(indices, np.int64)])
