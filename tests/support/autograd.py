"""The differentiable cases, and the check of their gradients under torch's autograd."""

import pytest

from nkern.ir.schema import OPS
from tests.support.cases import EVERY_OP, OPTIONS
from tests.support.checking import BF16, F32, F64, A, Case, as_tuple, assert_close, noise
from tests.support.product_cases import FUSED
from tests.support.product_checking import Linear, Matmul
from tests.support.torch_twins import TORCH, torch

BROADCASTS = [
    Case("add", (4, 1, 200), b=A(shape=(5, 1))),
    Case("mul", (200,), b=A(shape=(3, 200))),
    Case("mul", (3, 200), b=-3.0),
    Case("blend", (3, 200), b=A(shape=()), alpha=0.75, beta=-1.5),
    Linear((20, 200)),
    Linear((2, 3, 20, 200), activation="gelu_tanh", **FUSED),
    Matmul((2, 3, 200), (200, 20)),
    Matmul((1, 3, 200), (2, 200, 20)),
]


CASES = [case for case in EVERY_OP + OPTIONS + BROADCASTS if OPS[case.op].vjp]


CASES = [case for case in CASES if case.dtype == F32]


ONE_OF_EACH_KIND = ("silu_mul", "fused_add_rms_norm", "softmax")


def sampled(cases):
    """Each case costs seconds, so most wait for --thorough."""
    return [
        case if case in EVERY_OP and case.op in ONE_OF_EACH_KIND else pytest.param(case, marks=pytest.mark.thorough)
        for case in cases
    ]


def tensor(values, device, dtype=None):
    dtype = dtype or values.dtype.name
    return torch.tensor(values.astype(F64), dtype=getattr(torch, dtype), device=device, requires_grad=True)


def leaves(case, device, dtype=None):
    return {name: tensor(values, device, dtype) for name, values in case.inputs().items()}


def gradients(function, arrays, options, used=slice(None)):
    results = as_tuple(function(**arrays, **options))[used]
    grads = [tensor(noise(y.shape, BF16, seed), y.device).detach().to(y.dtype) for seed, y in enumerate(results)]
    kept = [grad.clone() for grad in grads]
    found = torch.autograd.grad(results, list(arrays.values()), grads, allow_unused=True)
    assert all(map(torch.equal, grads, kept)), "an incoming gradient was overwritten"
    return dict(zip(arrays, found))


def assert_same_gradients(case, device, function, used=slice(None)):
    ours = gradients(function, leaves(case, device), case.options, used)
    theirs = gradients(TORCH[case.op], leaves(case, "cpu", F64), case.options, used)
    for name, want in theirs.items():
        assert (ours[name] is None) == (want is None)
        if want is not None:
            assert want.any()
            assert_close(ours[name], want.numpy(), f"the gradient of {name}")
