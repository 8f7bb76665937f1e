"""The conventions of the `_bwd` ops, with the answers written out."""

import pytest

import nkern as nk
from tests.support.checking import assert_reads, on

pytestmark = pytest.mark.quick


def test_a_gradient_is_overwritten_only_on_request(device):
    grad, x = on(device, [1, 0, 0, 0]), on(device, [1, 0, 0, 0])
    assert_reads(nk.rms_norm_bwd(grad, x, eps=1e-4)[0], [0.0008, 0, 0, 0], places=5)
    assert_reads(grad, [1, 0, 0, 0])
    assert nk.rms_norm_bwd(grad, x, eps=1e-4, out=(grad, None)) == (grad, None)
    assert_reads(grad, [0.0008, 0, 0, 0], places=5)


def test_the_residuals_gradient_joins_after_the_jacobian(device):
    grad, pre_norm, grad_pre_norm = on(device, [1, 0]), on(device, [3, 4]), on(device, [1, 1])
    d_input, _ = nk.fused_add_rms_norm_bwd(grad, pre_norm, eps=0, grad_pre_norm=grad_pre_norm)
    assert_reads(d_input, [1.181019, 0.864235])


def test_slopes_at_zero(device):
    grad, zero = on(device, [3, 3]), on(device, [0.0, -0.0])
    assert_reads(nk.relu_bwd(grad, zero), [0, 0])
    assert_reads(nk.leaky_relu_bwd(grad, zero), [3, 3])
    assert_reads(nk.elu_bwd(grad, zero, alpha=2), [6, 6])
