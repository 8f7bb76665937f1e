"""The reference against independent ones: its own differences, and torch in float64 with autograd."""

import numpy as np
import pytest

from nkern import reference
from tests.support.cases import CASES, EVERY_OP, OPTIONS
from tests.support.checking import as_tuple
from tests.support.torch_twins import layer_norm, rms_norm, torch

pytestmark = pytest.mark.quick

TWINNED = [case for case in CASES if 0 < case.size < 100_000 and case.twin()]
_STEP = 1e-6


def gradients_among(cases):
    return [case for case in cases if case.op.endswith("_bwd")]


def wide_inputs(case):
    return {name: x if x.dtype.kind in "iub" else x.astype(np.float64) for name, x in case.inputs().items()}


def incoming(inputs):
    return [x for name, x in inputs.items() if name.startswith("grad")]


def gradients(case, point, inputs):
    """The reference's, by the names of the forward op's arrays."""
    return dict(zip(point, [gradient for gradient in case.expected(inputs) if gradient is not None]))


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine is None) == (other is None)
        if mine is not None:
            size = np.abs(mine[np.isfinite(mine)]).max()
            np.testing.assert_allclose(mine, other.detach().numpy(), rtol=0, atol=1e-10 * size)


@pytest.mark.parametrize("case", gradients_among(EVERY_OP + OPTIONS), ids=str)
def test_backward_is_the_slope_of_forward(case):
    """By central differences, along one random direction in each array."""
    point, inputs = case.primal(wide_inputs(case))
    forward, random = getattr(case.oracle, case.op.removesuffix("_bwd")), np.random.default_rng(0)
    found = gradients(case, point, inputs)
    assert found
    for name, gradient in found.items():
        direction = random.normal(size=gradient.shape)
        ahead, behind = (
            as_tuple(forward(**point | {name: point[name] + step * direction}, **case.wide_options))
            for step in (_STEP, -_STEP)
        )
        slope = sum(np.sum(grad * (a - b)) for grad, a, b in zip(incoming(inputs), ahead, behind)) / (2 * _STEP)
        assert abs(slope - np.sum(gradient * direction)) < 1e-6 * np.linalg.norm(gradient), name


@pytest.mark.parametrize("case", [case for case in TWINNED if not case.op.endswith("_bwd")], ids=str)
def test_forward_is_torchs(case):
    inputs = wide_inputs(case)
    theirs = case.twin()(**{name: torch.tensor(x) for name, x in inputs.items()}, **case.wide_options)
    assert_same(case.expected(inputs), as_tuple(theirs))


@pytest.mark.parametrize("case", gradients_among(TWINNED), ids=str)
def test_backward_is_autograds(case):
    point, inputs = case.primal(wide_inputs(case))
    ours, grads = gradients(case, point, inputs), [torch.tensor(x) for x in incoming(inputs)]
    leaves = {name: torch.tensor(x, requires_grad=name in ours) for name, x in point.items()}
    results = as_tuple(case.twin()(**leaves, **case.wide_options))
    assert_same(ours.values(), torch.autograd.grad(results[: len(grads)], [leaves[name] for name in ours], grads))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_norm_is_of_the_sum_as_rounded(dtype):
    x, residual = np.random.default_rng(0).normal(size=(2, 3, 50)).astype(dtype)
    narrow_x, narrow_residual = (torch.tensor(v.astype(np.float32)).to(getattr(torch, dtype)) for v in (x, residual))
    total = (narrow_x + narrow_residual).double()
    assert_same(reference.fused_add_rms_norm(x, residual), (rms_norm(total), total))
    assert_same(reference.fused_add_layer_norm(x, residual), (layer_norm(total), total))
