"""The reference against an independent one: torch in float64, with autograd for every gradient."""

import numpy as np
import pytest

from nkern import reference
from tests.support.cases import EVERY_OP, MAGNITUDES, OPTIONS, SHAPES
from tests.support.checking import as_tuple
from tests.support.product_cases import EPILOGUES
from tests.support.torch_twins import TORCH, layer_norm, rms_norm, torch

CASES = [case for case in EVERY_OP + OPTIONS + SHAPES + MAGNITUDES + EPILOGUES if case.size < 100_000]


def wide_inputs(case):
    return {name: x if name == "indices" else x.astype(np.float64) for name, x in case.inputs().items()}


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine is None) == (other is None)
        if mine is not None:
            np.testing.assert_allclose(mine, other.detach().numpy(), rtol=0, atol=1e-10 * np.abs(mine).max())


@pytest.mark.parametrize("case", [case for case in CASES if not case.op.endswith("_bwd")], ids=str)
def test_forward_is_torchs(case):
    inputs = wide_inputs(case)
    theirs = TORCH[case.op](**{name: torch.tensor(x) for name, x in inputs.items()}, **case.options)
    assert_same(case.expected(inputs), as_tuple(theirs))


@pytest.mark.parametrize("case", [case for case in CASES if case.op.endswith("_bwd")], ids=str)
def test_backward_is_autograds(case):
    forward, inputs = case.op.removesuffix("_bwd"), wide_inputs(case)
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in inputs.items()}
    grads = [leaves.pop(name).detach() for name in ("grad", "grad_pre_norm") if name in leaves]
    if "y" in leaves:
        leaves = {"x": leaves["y"]}
        inputs["y"] = reference.softmax(inputs["y"], **case.options)
    if "pre_norm" in leaves:
        leaves["x"] = leaves.pop("pre_norm")
        leaves["residual"] = torch.zeros_like(leaves["x"])
    results = as_tuple(TORCH[forward](**leaves, **case.options))
    torch.autograd.backward(results[: len(grads)], grads)

    names = ("a", "b") if "a" in leaves else ("x", "weight", "bias")
    ours = case.expected(inputs)
    assert_same(ours, [leaves[name].grad if name in leaves else None for name in names[: len(ours)]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_norm_is_of_the_sum_as_rounded(dtype):
    x, residual = np.random.default_rng(0).normal(size=(2, 3, 50)).astype(dtype)
    narrow_x, narrow_residual = (torch.tensor(v.astype(np.float32)).to(getattr(torch, dtype)) for v in (x, residual))
    total = (narrow_x + narrow_residual).double()
    assert_same(reference.fused_add_rms_norm(x, residual), (rms_norm(total), total))
    assert_same(reference.fused_add_layer_norm(x, residual), (layer_norm(total), total))
