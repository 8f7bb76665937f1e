"""Liger's kernels under nkern's names. Each function returns the call to time, and not its result."""

from collections.abc import Callable
from functools import partial

from liger_kernel.transformers import functional
from torch import Tensor

from benchmarks.peers.libraries import EPS
from nkern.bench.timer import Call


def _both(function: Call) -> tuple[Callable[..., Call], Callable[..., Call]]:
    def backward(grad: Tensor, *arrays: Tensor) -> Call:
        """Without autograd's engine, and on copies, as some of its kernels overwrite what they are given."""
        y, own = function(*(x.clone().requires_grad_() for x in arrays)), grad.clone()
        return lambda: tuple(x.detach() for x in y.grad_fn.apply(own)[: len(arrays)])

    return partial(partial, function), backward


rms_norm, rms_norm_bwd = _both(partial(functional.liger_rms_norm, eps=EPS, in_place=False))
layer_norm, layer_norm_bwd = _both(partial(functional.liger_layer_norm, eps=EPS))
silu_mul, silu_mul_bwd = _both(functional.liger_swiglu)
fused_add_rms_norm = partial(partial, functional.liger_fused_add_rms_norm, eps=EPS)
softmax = partial(partial, functional.liger_softmax)
