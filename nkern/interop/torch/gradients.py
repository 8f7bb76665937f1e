"""Backward passes that take more than one call of a `_bwd` op.

Each takes what is `Wanted`, the incoming gradients, the saved tensors and the op's options, and returns a gradient for
each of the op's arrays. Autograd casts one whose dtype is not its primal's.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

import nkern as nk

Maybe: TypeAlias = Tensor | None
Wanted = list[tuple[torch.Size, torch.dtype] | None]
"""For each of an op's arrays, its shape and dtype if it requires grad."""
Backward = Callable[..., tuple[Maybe, ...]]


def _summed_to(primal: tuple[torch.Size, torch.dtype], grad: Tensor) -> Tensor:
    """The gradient of an operand that was broadcast to `grad`'s shape."""
    shape, dtype = primal
    padded = (None,) * (grad.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size is None or (size == 1 and grad.shape[axis] != 1))
    return nk.sum(grad, axes, out_dtype=dtype).reshape(shape) if axes else grad


def _unrounded(primal: tuple[torch.Size, torch.dtype], shape: tuple[int, ...]) -> torch.dtype:
    """The dtype for terms of this shape, which must not be rounded to 16 bits if they have yet to be summed."""
    return primal[1] if math.prod(shape) == math.prod(primal[0]) else torch.promote_types(primal[1], torch.float32)


def _as_matrix(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


def add(wanted: Wanted, grad: Tensor, *_: str) -> tuple[Maybe, ...]:
    return tuple(primal and _summed_to(primal, grad) for primal in wanted)


def mul(wanted: Wanted, grad: Tensor, a: Tensor, b: Tensor) -> tuple[Maybe, ...]:
    return _each_scaled(wanted, grad, b, a)


def mul_number(wanted: Wanted, grad: Tensor, number: str) -> tuple[Maybe, ...]:
    return _each_scaled(wanted, grad, float.fromhex(number))


def blend(wanted: Wanted, grad: Tensor, alpha: float, beta: float) -> tuple[Maybe, ...]:
    return _each_scaled(wanted, grad, alpha, beta)


def _each_scaled(wanted: Wanted, grad: Tensor, *factors: Tensor | float) -> tuple[Maybe, ...]:
    def scaled(dtype: torch.dtype, factor: Tensor | float) -> Tensor:
        return nk.mul(grad.to(dtype), factor.to(dtype) if isinstance(factor, Tensor) else factor)

    return tuple(
        primal and _summed_to(primal, scaled(_unrounded(primal, grad.shape), factor))
        for primal, factor in zip(wanted, factors)
    )


def softmax(wanted: Wanted, grad: Tensor, y: Tensor, axis: int, scale: float) -> tuple[Maybe, Maybe]:
    x, mask = wanted
    d_mask = mask and _summed_to(
        mask, nk.softmax_bwd(grad, y.to(torch.promote_types(y.dtype, _unrounded(mask, y.shape))), axis)
    )
    return x and nk.softmax_bwd(grad, y, axis, scale=scale), d_mask


def fused_add_rms_norm(
    wanted: Wanted, grad: Maybe, passed: Maybe, pre_norm: Tensor, weight: Maybe, eps: float, offset: float, _: Any
) -> tuple[Maybe, ...]:
    if grad is None:
        return passed, passed, None
    d_input, d_weight = nk.fused_add_rms_norm_bwd(
        grad, pre_norm, weight, eps, grad_pre_norm=passed, weight_offset=offset
    )
    return d_input, d_input, d_weight


def fused_add_layer_norm(
    wanted: Wanted, grad: Maybe, passed: Maybe, pre_norm: Tensor, weight: Maybe, bias: Maybe, eps: float, _: Any
) -> tuple[Maybe, ...]:
    if grad is None:
        return passed, passed, None, None
    d_input, *parameters = nk.fused_add_layer_norm_bwd(grad, pre_norm, weight, bias, eps, grad_pre_norm=passed)
    return d_input, d_input, *parameters


def rms_norm_residual(
    wanted: Wanted, grad: Tensor, x: Tensor, residual: Tensor, weight: Maybe, *options: Any
) -> tuple[Maybe, ...]:
    if x.dtype == residual.dtype:
        pre_norm = nk.add(x, residual)
    else:
        _, pre_norm = nk.fused_add_rms_norm(x, residual, out_dtype=grad.dtype)
    return fused_add_rms_norm(wanted, grad, None, pre_norm, weight, *options)


def linear(
    wanted: Wanted, grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, activation: str | None, _: Any
) -> tuple[Maybe, ...]:
    """The activation's input was never stored, so it is worked out again."""
    terms = grad
    if activation:
        name, options = ("gelu", ("tanh",)) if activation == "gelu_tanh" else (activation, ())
        unrounded = nk.linear(x, weight, bias, out_dtype=torch.promote_types(grad.dtype, torch.float32))
        terms = getattr(nk, f"{name}_bwd")(grad, unrounded, *options)
    inner = terms.to(grad.dtype)
    return (
        wanted[0] and nk.linear(inner, weight.T, out_dtype=x.dtype),
        wanted[1] and nk.matmul(_as_matrix(inner).T, _as_matrix(x), out_dtype=weight.dtype),
        wanted[2] and _summed_to(wanted[2], terms),
        wanted[3] and grad,
    )


def matmul(wanted: Wanted, grad: Tensor, a: Tensor, b: Tensor, _: Any) -> tuple[Maybe, Maybe]:
    def product(primal: tuple[torch.Size, torch.dtype], left: Tensor, right: Tensor) -> Tensor:
        shape = (*grad.shape[:-2], left.shape[-2], right.shape[-1])
        return _summed_to(primal, nk.matmul(left, right, out_dtype=_unrounded(primal, shape)))

    d_a = wanted[0] and product(wanted[0], grad, b.mT)
    if b.ndim == 2:  # One product sums over the batch, with no matrix for each entry.
        a, grad = _as_matrix(a), _as_matrix(grad)
    return d_a, wanted[1] and product(wanted[1], a.mT, grad)
