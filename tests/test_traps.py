"""Small forms of faults that kernels of this kind are known for, with their answers written out."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.checking import F16, F32, assert_close, noise, on
from tests.layouts import Placed, bits, shifted
from tests.targets import HARDWARE


def assert_reads(result, values, places=6):
    np.testing.assert_allclose(nk.to_numpy(result).astype(np.float64), values, rtol=0, atol=10.0**-places)


@pytest.mark.on("cpu", "cuda", "simulator")
def test_offsets_past_32_bits(device):
    x = nk.empty((3, 2**30), dtype=F16, device=device)[:, :4]
    nk.copy(on(device, [[1] * 4, [-2] * 4, [3] * 4], F16), out=x)
    assert_reads(nk.rms_norm(x), [[1] * 4, [-1] * 4, [1] * 4])


def test_column_stride(device):
    y = nk.rms_norm(on(device, [[1, 2, 3], [4, 5, 6]]).T, eps=1e-6)
    assert_reads(y, [[0.342997, 1.371989], [0.525226, 1.313064], [0.632456, 1.264911]])


@pytest.mark.parametrize("half", [3, 3420])
def test_misaligned_halves_of_a_projection(device, half):
    values = noise((2, 2 * half), F16)
    x = on(device, values, F16)
    assert_close(nk.silu_mul(x[:, :half], x[:, half:]), reference.silu_mul(values[:, :half], values[:, half:]))


def test_halves_of_three(device):
    x = on(device, [[1, 2, 3, 4, 5, 6]], F16)
    assert_reads(nk.silu_mul(x[:, :3], x[:, 3:]), [[2.924, 8.808, 17.146]], places=2)


def test_an_empty_batch_and_then_a_full_one(device):
    nothing, weight = nk.empty((0, 8), device=device), on(device, [1] * 8)
    d_x, d_weight = nk.rms_norm_bwd(nothing, nothing, weight, out=(None, on(device, [7] * 8)))
    assert d_x.shape == (0, 8)
    assert_reads(d_weight, [0] * 8)
    assert_reads(nk.rms_norm(on(device, [[-3] * 8]), weight, eps=0), [[-1] * 8])


@pytest.mark.on(*HARDWARE)
def test_more_rows_than_a_grid_has(device):
    assert_reads(nk.softmax(on(device, [[0, 1]] * 65537)), [[0.268941, 0.731059]] * 65537)


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("op", ["softmax", "layer_norm_bwd"])
def test_every_run_gives_the_same_bits(device, op):
    shapes = [(64, 4096)] if op == "softmax" else [(64, 4096), (64, 4096), (4096,), (4096,)]
    inputs = [noise(shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays = [on(device, values) for values in inputs]

    def run(module, arguments):
        results = getattr(module, op)(*arguments)
        return [nk.to_numpy(result) for result in ([results] if op == "softmax" else results)]

    first = run(nk, arrays)
    for got, want in zip(first, run(reference, inputs)):
        assert_close(got, want)
    for _ in range(200):
        assert all(np.array_equal(bits(got), bits(want)) for got, want in zip(run(nk, arrays), first))


def test_one_buffer_in_two_roles(device):
    x = on(device, [-1, 2, -3, 4, 9, 9, 9, 9])
    nk.relu(x[:4], out=x[4:])
    assert_reads(x, [-1, 2, -3, 4, 0, 2, 0, 4])
    nk.relu(x[:4], out=x[:4])
    assert_reads(x, [0, 2, 0, 4, 0, 2, 0, 4])


def test_half_a_word(device):
    out = Placed(np.full(3, 9, F16), device, shifted)
    nk.relu(on(device, [-1, 2, 3], F16), out=out.array)
    assert_reads(out.read(), [0, 2, 3])


def test_large_mean(device):
    y = nk.layer_norm(on(device, [40000, 40001, 40002, 40003]))
    assert_reads(y, [-1.341635, -0.447212, 0.447212, 1.341635])


def test_squares_that_overflow_float16(device):
    assert_reads(nk.rms_norm(on(device, [300, -300, 300, -300], F16)), [1, -1, 1, -1])


def test_a_wholly_masked_row(device):
    y = nk.softmax(on(device, [[-np.inf] * 3, [0, 1, 2]]))
    assert_reads(y, [[np.nan] * 3, [0.090031, 0.244728, 0.665241]])


def test_tanh_far_from_zero(device):
    assert_reads(nk.tanh(on(device, [-1000, -46, 12, 46, 89, 1000])), [-1, -1, 1, 1, 1, 1])


@pytest.mark.parametrize("dtype", [F32, F16])
def test_gelus_cubic(device, dtype):
    y = nk.gelu(on(device, [20.625, -13.25, 100, -100], dtype), approximate="tanh")
    assert_reads(y, [20.625, 0, 100, 0])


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


def test_an_offset_without_a_weight_scales_nothing(device):
    assert_reads(nk.rms_norm(on(device, [2, -2]), eps=0, weight_offset=1), [1, -1])


@pytest.mark.on(*HARDWARE)
def test_equal_terms_do_not_drift(device):
    """Each is rounded the same way as it joins a float32 sum, so that a long chain of them is off by 1e-4."""
    wide, tall = (on(device, np.full(shape, 0.3)) for shape in [(2, 262144), (2**20, 8)])
    assert_close(nk.rms_norm(wide, eps=0), np.ones(wide.shape))
    assert_close(nk.sum(wide, axis=1), [0.3 * 262144] * 2)
    assert_close(nk.sum(tall, axis=0), [0.3 * 2**20] * 8)
    assert_close(nk.rms_norm_bwd(tall, tall, tall[0], eps=0)[1], [0.3 * 2**20] * 8)
    logits = np.full((8000, 8), 0.3, F32)
    logits[0] = 2
    assert_close(nk.softmax(on(device, logits), axis=0), reference.softmax(logits, axis=0))
