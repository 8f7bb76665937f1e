"""The norms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.reference.base import Array, Maybe, wide, wide_or


def _mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def _normed(x: Array, eps: float, centre: bool) -> tuple[Array, Array]:
    """The normalised rows, and the factor that scaled each."""
    x = wide(x)
    for _ in range(2 * centre):  # The second time takes off what rounding left of a large mean.
        x = x - _mean(x)
    squares = _mean(x * x)
    scale = np.where(squares < np.inf, 1 / np.sqrt(squares + eps), np.nan)
    return x * scale, scale


def _normed_bwd(grad: Array, x: Array, eps: float, centre: bool) -> Array:
    normed, scale = _normed(x, eps, centre)
    return (grad - (_mean(grad) if centre else 0) - normed * _mean(grad * normed)) * scale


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


def group_norm(
    x: Array, num_groups: int, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5, channels_last: bool = False
) -> Array:
    if channels_last:
        return np.moveaxis(group_norm(np.moveaxis(x, -1, 1), num_groups, weight, bias, eps), 1, -1)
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
    grad: Array, x: Array, num_groups: int, weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5,
    channels_last: bool = False,
) -> tuple[Array, Maybe, Maybe]:  # fmt: skip
    if channels_last:
        d_x, *rest = group_norm_bwd(np.moveaxis(grad, -1, 1), np.moveaxis(x, -1, 1), num_groups, weight, bias, eps)
        return np.moveaxis(d_x, 1, -1), rest[0], rest[1]
    weighted = _by_group(wide(grad) * _by_channel(weight, 1, x), num_groups)
    d_x = _normed_bwd(weighted, _by_group(x, num_groups), eps, centre=True).reshape(x.shape)
    return d_x, _sum_to(weight, wide(grad) * group_norm(x, num_groups, eps=eps), 1), _sum_to(bias, wide(grad), 1)
