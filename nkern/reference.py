"""Every op in float64 NumPy, under its public name and arguments: the oracle for tests and benchmarks.

Arguments are NumPy arrays of any dtype, and results are float64 and unrounded. No op ever falls back to this.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from nkern.products import NF4_LEVELS

Array = np.ndarray
Maybe = np.ndarray | None
Curve = Callable[..., Array]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_CUBIC, _GAIN = 0.044715, math.sqrt(2 / math.pi)


def _wide(x: Any) -> Array:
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


def _activation(function: Curve, slope: Curve) -> tuple[Curve, Curve]:
    def evaluate(curve: Curve, x: Array, *option: Any, **named: Any) -> Array:
        x = _wide(x)
        with np.errstate(all="ignore"):
            return np.where(np.isnan(x), np.nan, curve(x, *option, **named))

    def backward(grad: Array, x: Array, *option: Any, **named: Any) -> Array:
        return _wide(grad) * evaluate(slope, x, *option, **named)

    return lambda x, *option, **named: evaluate(function, x, *option, **named), backward


def _gate(forward: Curve, backward: Curve) -> tuple[Curve, Callable[..., tuple[Array, Array]]]:
    def gate(a: Array, b: Array, *option: Any, **named: Any) -> Array:
        return forward(a, *option, **named) * _wide(b)

    def gate_bwd(grad: Array, a: Array, b: Array, *option: Any, **named: Any) -> tuple[Array, Array]:
        return _wide(grad) * backward(b, a, *option, **named), gate(a, grad, *option, **named)

    return gate, gate_bwd


relu, relu_bwd = _activation(lambda x: np.maximum(x, 0), lambda x: x > 0)
sigmoid, sigmoid_bwd = _activation(_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x))
tanh, tanh_bwd = _activation(np.tanh, lambda x: np.cosh(x) ** -2)
silu, silu_bwd = _activation(
    _with_limits(lambda x: x * _sigmoid(x), 0, np.inf),
    _with_limits(lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)), 0, 1),
)
squared_relu, squared_relu_bwd = _activation(lambda x: np.maximum(x, 0) ** 2, lambda x: 2 * np.maximum(x, 0))
gelu, gelu_bwd = _activation(_with_limits(_gelu, 0, np.inf), _with_limits(_gelu_slope, 0, 1))
leaky_relu, leaky_relu_bwd = _activation(_leaky_relu, lambda x, negative_slope=0.01: np.where(x < 0, negative_slope, 1))
elu, elu_bwd = _activation(
    lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    lambda x, alpha=1.0: np.where(x > 0, 1, alpha * np.exp(x)),
)

silu_mul, silu_mul_bwd = _gate(silu, silu_bwd)
gelu_mul, gelu_mul_bwd = _gate(gelu, gelu_bwd)
relu_mul, relu_mul_bwd = _gate(relu, relu_bwd)
sigmoid_mul, sigmoid_mul_bwd = _gate(sigmoid, sigmoid_bwd)


def _mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def _normed(x: Array, eps: float, centre: bool) -> tuple[Array, Array]:
    """The normalised rows, and the factor that scaled each."""
    x = _wide(x) - _mean(_wide(x)) if centre else _wide(x)
    scale = 1 / np.sqrt(_mean(x * x) + eps)
    return x * scale, scale


def _normed_bwd(grad: Array, x: Array, eps: float, centre: bool) -> Array:
    normed, scale = _normed(x, eps, centre)
    return (grad - (_mean(grad) if centre else 0) - normed * _mean(grad * normed)) * scale


def _or(array: Maybe, default: float, offset: float = 0.0) -> Any:
    return default if array is None else _wide(array) + offset


def _sum_to(parameter: Maybe, terms: Array, axis: int = -1) -> Maybe:
    others = tuple(other for other in range(terms.ndim) if other != axis % terms.ndim)
    return None if parameter is None else terms.sum(others)


def _rounded_sum(x: Array, residual: Array) -> Array:
    """Added in the arithmetic's precision and then stored, as the contract says."""
    working = np.float64 if residual.dtype == np.float64 else np.float32
    return _wide((_wide(x) + _wide(residual)).astype(working).astype(residual.dtype))


def rms_norm(x: Array, weight: Maybe = None, eps: float = 1e-5, *, weight_offset: float = 0.0) -> Array:
    return _normed(x, eps, centre=False)[0] * _or(weight, 1, weight_offset)


def rms_norm_residual(x: Array, residual: Array, *rest: Any, **named: Any) -> Array:
    return rms_norm(_rounded_sum(x, residual), *rest, **named)


def fused_add_rms_norm(x: Array, residual: Array, *rest: Any, **named: Any) -> tuple[Array, Array]:
    return rms_norm_residual(x, residual, *rest, **named), _rounded_sum(x, residual)


def layer_norm(x: Array, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5) -> Array:
    return _normed(x, eps, centre=True)[0] * _or(weight, 1) + _or(bias, 0)


def fused_add_layer_norm(x: Array, residual: Array, *rest: Any, **named: Any) -> tuple[Array, Array]:
    return layer_norm(_rounded_sum(x, residual), *rest, **named), _rounded_sum(x, residual)


def _by_group(x: Array, num_groups: int) -> Array:
    return x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)


def _by_channel(parameter: Maybe, default: float, x: Array) -> Any:
    return np.reshape(_or(parameter, default), (-1,) + (1,) * (x.ndim - 2))


def group_norm(x: Array, num_groups: int, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5) -> Array:
    normed = layer_norm(_by_group(x, num_groups), eps=eps).reshape(x.shape)
    return normed * _by_channel(weight, 1, x) + _by_channel(bias, 0, x)


def rms_norm_bwd(
    grad: Array, x: Array, weight: Maybe = None, eps: float = 1e-5, *, weight_offset: float = 0.0
) -> tuple[Array, Maybe]:
    d_x = _normed_bwd(_wide(grad) * _or(weight, 1, weight_offset), x, eps, centre=False)
    return d_x, _sum_to(weight, _wide(grad) * rms_norm(x, eps=eps))


def layer_norm_bwd(
    grad: Array, x: Array, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> tuple[Array, Maybe, Maybe]:
    d_x = _normed_bwd(_wide(grad) * _or(weight, 1), x, eps, centre=True)
    return d_x, _sum_to(weight, _wide(grad) * layer_norm(x, eps=eps)), _sum_to(bias, _wide(grad))


def _after_add(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def fused(grad: Array, pre_norm: Array, *rest: Any, grad_pre_norm: Maybe = None, **named: Any) -> tuple[Any, ...]:
        d_input, *parameters = backward(grad, pre_norm, *rest, **named)
        return d_input + _or(grad_pre_norm, 0), *parameters

    return fused


fused_add_rms_norm_bwd, fused_add_layer_norm_bwd = _after_add(rms_norm_bwd), _after_add(layer_norm_bwd)


def group_norm_bwd(
    grad: Array, x: Array, num_groups: int, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> tuple[Array, Maybe, Maybe]:
    weighted = _by_group(_wide(grad) * _by_channel(weight, 1, x), num_groups)
    d_x = _normed_bwd(weighted, _by_group(x, num_groups), eps, centre=True).reshape(x.shape)
    return d_x, _sum_to(weight, _wide(grad) * group_norm(x, num_groups, eps=eps), 1), _sum_to(bias, _wide(grad), 1)


def softmax(x: Array, axis: int = -1, *, scale: float = 1.0, mask: Maybe = None) -> Array:
    logits = _wide(x) * scale + _or(mask, 0)
    masses = np.exp(logits - logits.max(axis, keepdims=True, initial=-np.inf))
    return masses / masses.sum(axis, keepdims=True)


def softmax_bwd(grad: Array, y: Array, axis: int = -1, *, scale: float = 1.0) -> Array:
    grad, y = _wide(grad), _wide(y)
    return scale * y * (grad - (grad * y).sum(axis, keepdims=True))


def add(a: Array, b: Array | float) -> Array:
    return _wide(a) + _wide(b)


def mul(a: Array, b: Array | float) -> Array:
    return _wide(a) * _wide(b)


def blend(a: Array, b: Array, alpha: float, beta: float) -> Array:
    return alpha * _wide(a) + beta * _wide(b)


def copy(x: Array) -> Array:
    return _wide(x)


def take(table: Array, indices: Any) -> Array:
    return _wide(table[np.asarray(indices, np.int64)])


_EPILOGUES: dict[str | None, Curve] = {
    None: _wide,
    "relu": relu,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "silu": silu,
    "squared_relu": squared_relu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, "tanh"),
}


def linear(
    x: Array, weight: Any, bias: Maybe = None, *, activation: str | None = None, residual: Maybe = None
) -> Array:
    weight = dequantize(weight) if hasattr(weight, "codes") else _wide(weight)
    return _EPILOGUES[activation](_wide(x) @ weight.T + _or(bias, 0.0)) + _or(residual, 0.0)


def matmul(a: Array, b: Array) -> Array:
    return _wide(a) @ _wide(b)


def _ratio(x: Array, scale: Array) -> Array:
    return np.divide(x, scale, out=np.zeros_like(x), where=scale > 0)


def quantize_int8(weight: Array) -> SimpleNamespace:
    left, least = _wide(weight), {}
    for axis in (1, 0) if len(weight) > weight.shape[1] else (0, 1):
        least[axis] = left.min(axis)
        left = left - np.expand_dims(least[axis], axis)
    rx = left.max(0)
    left = _ratio(left, rx)
    ry = left.max(1)
    codes = np.rint(_ratio(left, ry[:, None]) * 255).astype(np.uint8)
    return SimpleNamespace(codes=codes, mx=least[0], rx=rx, my=least[1], ry=ry, shape=weight.shape)


def quantize_nf4(weight: Array, block_size: int = 64) -> SimpleNamespace:
    columns = np.arange(weight.shape[1])
    absmax = np.maximum.reduceat(np.abs(_wide(weight)), columns[::block_size], 1)
    ratios = _ratio(_wide(weight), absmax[:, columns // block_size])
    levels = np.pad(np.abs(ratios[..., None] - NF4_LEVELS).argmin(-1), ((0, 0), (0, len(columns) % 2)))
    codes = (levels[:, ::2] + 16 * levels[:, 1::2]).astype(np.uint8)
    return SimpleNamespace(codes=codes, absmax=absmax, shape=weight.shape, block_size=block_size)


def dequantize(matrix: Any) -> Array:
    """`matrix` has the fields of an Int8Matrix or an NF4Matrix, on the host."""
    if not hasattr(matrix, "absmax"):
        scaled = _wide(matrix.codes) / 255 * _wide(matrix.ry)[:, None] * _wide(matrix.rx)
        return scaled + _wide(matrix.my)[:, None] + _wide(matrix.mx)
    columns = np.arange(matrix.shape[1])
    levels = np.asarray(matrix.codes)[:, columns // 2] >> columns % 2 * 4 & 15
    return np.array(NF4_LEVELS)[levels] * _wide(matrix.absmax)[:, columns // matrix.block_size]
