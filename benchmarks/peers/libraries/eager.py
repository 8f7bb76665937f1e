"""torch eager under nkern's names. Each function returns the call to time, and not its result.

A backward call is given whatever autograd would have saved from the forward pass, and where ATen has the kernel it
is called directly, so that torch pays for neither.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import nkern as nk
from benchmarks.peers.libraries import EPS
from nkern.bench.timer import Call

aten = torch.ops.aten
Maker = Callable[..., Call]

_ALL_THREE = [True, True, True]


def _activation(forward: Call, backward: Call) -> tuple[Maker, Maker]:
    """`backward` takes the gradient, the input and the result."""
    return (
        lambda x, **options: partial(forward, x, **options),
        lambda grad, x, **options: partial(backward, grad, x, forward(x, **options), **options),
    )


def _gate(activation: Maker, activation_bwd: Maker) -> tuple[Maker, Maker]:
    def forward(a: Tensor, b: Tensor, **options: str) -> Call:
        activate = activation(a, **options)
        return lambda: activate() * b

    def backward(grad: Tensor, a: Tensor, b: Tensor, **options: str) -> Call:
        activated, inner = activation(a, **options)(), torch.empty_like(grad)
        chain = activation_bwd(inner, a, **options)

        def both() -> tuple[Tensor, Tensor]:
            torch.mul(grad, b, out=inner)
            return chain(), grad * activated

        return both

    return forward, backward


relu, relu_bwd = _activation(torch.relu, lambda g, x, y: aten.threshold_backward(g, y, 0))
sigmoid, sigmoid_bwd = _activation(torch.sigmoid, lambda g, x, y: aten.sigmoid_backward(g, y))
tanh, tanh_bwd = _activation(torch.tanh, lambda g, x, y: aten.tanh_backward(g, y))
silu, silu_bwd = _activation(F.silu, lambda g, x, y: aten.silu_backward(g, x))
squared_relu, squared_relu_bwd = _activation(lambda x: x.relu().square_(), lambda g, x, y: x.relu().mul_(g).mul_(2))
gelu, gelu_bwd = _activation(F.gelu, lambda g, x, y, **options: aten.gelu_backward(g, x, **options))
leaky_relu, leaky_relu_bwd = _activation(F.leaky_relu, lambda g, x, y: aten.leaky_relu_backward(g, x, 0.01, False))
elu, elu_bwd = _activation(F.elu, lambda g, x, y: aten.elu_backward(g, 1, 1, 1, False, x))


def rms_norm(x: Tensor, weight: Tensor) -> Call:
    return partial(F.rms_norm, x, weight.shape, weight, EPS)


def rms_norm_residual(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return lambda: F.rms_norm(x + residual, weight.shape, weight, EPS)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return lambda: (F.rms_norm(pre_norm := x + residual, weight.shape, weight, EPS), pre_norm)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return partial(F.layer_norm, x, weight.shape, weight, bias, EPS)


def fused_add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return lambda: (F.layer_norm(pre_norm := x + residual, weight.shape, weight, bias, EPS), pre_norm)


def _keeps_channels_last(x: Tensor) -> bool:
    """Only the CPU has such kernels for `group_norm`, and in 16 bits they are slower than transposing."""
    return x.is_cpu and x.itemsize > 2


def _as_images(pixels: Tensor) -> Tensor:
    """With the four axes that torch needs to see channels-last."""
    return pixels[:, None].permute(0, 3, 1, 2)


def group_norm(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, channels_last: bool = False) -> Call:
    if channels_last and _keeps_channels_last(x):
        images = _as_images(x)
        return lambda: F.group_norm(images, num_groups, weight, bias, EPS).flatten(2).mT
    if channels_last:
        return lambda: F.group_norm(x.mT, num_groups, weight, bias, EPS).mT.contiguous()
    return partial(F.group_norm, x, num_groups, weight, bias, EPS)


def rms_norm_bwd(grad: Tensor, x: Tensor, weight: Tensor) -> Call:
    if x.is_cuda:
        _, scales = aten._fused_rms_norm(x, weight.shape, weight, EPS)
        return partial(aten._fused_rms_norm_backward, grad, x, weight.shape, scales, weight, [True, True])
    return _through_autograd(rms_norm, grad, x, weight)


def layer_norm_bwd(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    _, means, scales = aten.native_layer_norm(x, weight.shape, weight, bias, EPS)
    return partial(aten.native_layer_norm_backward, grad, x, weight.shape, means, scales, weight, bias, _ALL_THREE)


def group_norm_bwd(
    grad: Tensor, x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, channels_last: bool = False
) -> Call:
    if channels_last and _keeps_channels_last(x):
        on_images = group_norm_bwd(_as_images(grad), _as_images(x), num_groups, weight, bias)
        return lambda: ((results := on_images())[0].flatten(2).mT, *results[1:])
    saved = x.mT.contiguous() if channels_last else x
    sizes = *saved.shape[:2], saved.shape[2:].numel(), num_groups
    _, means, scales = aten.native_group_norm(saved, weight, bias, *sizes, EPS)

    def backward(grad: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        return aten.native_group_norm_backward(grad, x, means, scales, weight, *sizes, _ALL_THREE)

    def transposing() -> tuple[Tensor, ...]:
        """The kernel takes only channels first. A compiler makes no copy, and so would have saved `x` itself."""
        d_x, *rest = backward(grad.mT.contiguous(), x.mT.contiguous() if torch.compiler.is_compiling() else saved)
        return d_x.mT.contiguous(), *rest

    return transposing if channels_last else partial(backward, grad, x)


def _after_add(backward: Maker) -> Maker:
    def make(*arguments: Tensor, grad_pre_norm: Tensor) -> Call:
        through_norm = backward(*arguments)

        def fused() -> tuple[Tensor, ...]:
            d_input, *parameters = through_norm()
            return d_input.add_(grad_pre_norm), *parameters

        return fused

    return make


fused_add_rms_norm_bwd, fused_add_layer_norm_bwd = _after_add(rms_norm_bwd), _after_add(layer_norm_bwd)


def softmax(x: Tensor, axis: int = -1, *, scale: float = 1.0, mask: Tensor | None = None) -> Call:
    if mask is None:
        return partial(torch.softmax, x, axis)
    return lambda: torch.softmax(torch.add(mask, x, alpha=scale), axis)


def sum(x: Tensor, axis: int, keepdims: bool = False) -> Call:
    return partial(torch.sum, x, axis, keepdims)


def add(a: Tensor, b: Tensor) -> Call:
    return partial(torch.add, a, b)


def mul(a: Tensor, b: Tensor) -> Call:
    return partial(torch.mul, a, b)


def blend(a: Tensor, b: Tensor, alpha: float, beta: float) -> Call:
    return lambda: (a * alpha).add_(b, alpha=beta)


def copy(x: Tensor) -> Call:
    return x.clone


def take(table: Tensor, indices: Tensor) -> Call:
    return partial(F.embedding, indices, table)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Call:
    """With tables in `x`'s dtype, as transformers has them."""
    turned, (cos, sin) = 2 * cos.shape[-1], (table[:, None].to(x.dtype) for table in (cos, sin))
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)

    def turn() -> Tensor:
        a, b = x[..., :turned].unflatten(-1, pairs).unbind(axis)
        y = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
        return y if turned == x.shape[-1] else torch.cat([y, x[..., turned:]], -1)

    return turn


def rope_bwd(grad: Tensor, cos: Tensor, sin: Tensor) -> Call:
    return rope(grad, cos, -sin)


def __getattr__(name: str) -> Maker:
    """Any other op is `torch.nn.functional`'s of that name, a gate of an activation, or a gradient of either."""
    if name.startswith("_"):
        raise AttributeError(name)
    this, op, is_backward = sys.modules[__name__], name.removesuffix("_bwd"), name.endswith("_bwd")
    if op.endswith("_mul"):
        activation = op.removesuffix("_mul")
        return _gate(getattr(this, activation), getattr(this, f"{activation}_bwd"))[is_backward]
    parameters = inspect.signature(getattr(nk, name)).parameters
    if "y" in parameters:
        kernel = getattr(aten, f"_{op}_backward_data")
        return lambda grad, y, axis=-1: partial(kernel, grad, y, axis, y.dtype)
    if is_backward:
        return partial(_through_autograd, getattr(this, op))
    function = getattr(F, name)
    if "axis" in parameters:
        return lambda x, axis=-1: partial(function, x, dim=axis)
    return partial(partial, function)


def _through_autograd(forward: Maker, grad: Tensor, *arrays: Tensor) -> Call:
    leaves = [x.detach().requires_grad_() for x in arrays]
    y = forward(*leaves)()

    def backward() -> Tensor | tuple[Tensor, ...]:
        if torch.compiler.is_compiling():  # It cannot see into a graph that was recorded before.
            grads = torch.func.vjp(lambda *given: forward(*given)(), *arrays)[1](grad)
        else:
            grads = torch.autograd.grad(y, leaves, grad, retain_graph=True)
        return grads if len(grads) > 1 else grads[0]

    return backward
