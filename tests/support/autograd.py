"""The differentiable cases, and the check of their gradients under torch's autograd."""

import pytest

from tests.support.cases import EVERY_OP, OPTIONS
from tests.support.checking import BF16, F32, F64, as_tuple, assert_close, noise
from tests.support.torch_twins import torch

TRACED = [case for case in EVERY_OP + OPTIONS if case.schema and case.schema.shapes]
CASES = [case for case in TRACED if case.schema.vjp and case.dtype == F32]
TWINNED = [case for case in CASES if case.twin()]
ONE_OF_EACH_KIND = ("silu_mul", "fused_add_rms_norm", "softmax")
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)]


def compiled(function, backend="aot_eager", **options):
    """As one graph, or with no `backend` the function itself."""
    return torch.compile(function, fullgraph=True, backend=backend, **options) if backend else function


def sampled(cases):
    """Each case costs seconds, so most wait for --thorough."""
    return [
        case if case in EVERY_OP and case.op in ONE_OF_EACH_KIND else pytest.param(case, marks=pytest.mark.thorough)
        for case in cases
    ]


def tensor(values, device, dtype=None):
    if values.dtype.kind in "iub":
        return torch.tensor(values, device=device)
    dtype = dtype or values.dtype.name
    return torch.tensor(values.astype(F64), dtype=getattr(torch, dtype), device=device, requires_grad=True)


def leaves(case, device, dtype=None):
    arrays = {name: tensor(values, device, dtype) for name, values in case.inputs().items()}
    return arrays | {name: arrays[name].detach() for name in case.constants}


def gradients(function, arrays, options, used=slice(None)):
    results = [y for y in as_tuple(function(**arrays, **options))[used] if y.requires_grad]
    grads = [tensor(noise(y.shape, BF16, seed), y.device).detach().to(y.dtype) for seed, y in enumerate(results)]
    kept = [grad.clone() for grad in grads]
    arrays = {name: x for name, x in arrays.items() if x.requires_grad}
    found = torch.autograd.grad(results, list(arrays.values()), grads, allow_unused=True)
    assert all(map(torch.equal, grads, kept)), "an incoming gradient was overwritten"
    return dict(zip(arrays, found))


def assert_same_gradients(case, device, function, used=slice(None)):
    ours = gradients(function, leaves(case, device), case.options, used)
    theirs = gradients(case.twin(), leaves(case, "cpu", F64), case.options, used)
    for name, want in theirs.items():
        assert (ours[name] is None) == (want is None)
        if want is not None:
            assert want.any()
            assert_close(ours[name], want.numpy(), f"the gradient of {name}")
