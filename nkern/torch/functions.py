"""Pairs of ops that need less memory or fewer passes over it when autograd takes each pair as one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import nkern as nk
from nkern.interop.torch import autograd
from nkern.ops.gate import MLP_GATES
from nkern.ops.gradients import as_matrix
from nkern.torch import products


def _with_saved(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a `backward` of a function that also takes the saved tensors, under the rules for our ops' own."""

    def decorate(vjp: Callable[..., Any]) -> Any:
        def backward(ctx: Any, *grads: Any) -> Any:
            return autograd.apply_vjp(name, vjp, ctx, (*grads, *ctx.saved_tensors))

        return staticmethod(backward)

    return decorate


class NormAndSkip(torch.autograd.Function):
    """`(rms_norm(x), x)`. The gradient that comes round the norm is then added by the norm's own kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.options = {"eps": eps, "weight_offset": offset}
        return nk.rms_norm(x, weight, eps, weight_offset=offset, out_dtype=dtype), x

    @_with_saved("rms_norm")
    def backward(ctx: Any, grad: Tensor, skipped: Tensor, x: Tensor, weight: Tensor) -> Any:
        return *nk.fused_add_rms_norm_bwd(grad, x, weight, grad_pre_norm=skipped, **ctx.options), None, None, None


class ProjectTwice(torch.autograd.Function):
    """`linear(x, first), linear(x, second)`. The second product of the backward pass adds to the first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, second: Tensor) -> Any:
        ctx.save_for_backward(x, first, second)
        return F.linear(x, first), F.linear(x, second)

    @_with_saved("gated_mlp")
    def backward(ctx: Any, d_a: Tensor, d_b: Tensor, x: Tensor, first: Tensor, second: Tensor) -> Any:
        d_a, d_b, rows = map(as_matrix, (d_a, d_b, x))
        return (d_a @ first).addmm_(d_b, second).view(x.shape), d_a.T @ rows, d_b.T @ rows


class GateAndProject(torch.autograd.Function):
    """`linear(gate(a, b), weight, bias)`. The gate's result, a fifth of what a block would keep, is made again."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        ctx.save_for_backward(a, b, weight)
        gate, ctx.gate_bwd = MLP_GATES[activation]
        linear, ctx.matmul = (nk.linear, nk.matmul) if products.are_ours(a) else (F.linear, torch.matmul)
        return linear(gate.run((a, b), (), None), weight, bias)

    @_with_saved("gated_mlp")
    def backward(ctx: Any, grad: Tensor, a: Tensor, b: Tensor | None, weight: Tensor) -> Any:
        rows = as_matrix(grad)
        d_gated = ctx.matmul(rows, weight).reshape(*grad.shape[:-1], weight.shape[1])
        d_a, d_b, gated = ctx.gate_bwd.run((d_gated, a, b), (True,), None)
        return d_a, d_b, ctx.matmul(rows.T, as_matrix(gated)), rows.sum(0) if ctx.needs_input_grad[3] else None, None
