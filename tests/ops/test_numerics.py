"""Overflow, cancellation and drift that kernels are known for, with the answers written out."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import F16, F32, assert_close, assert_reads, noise, on
from tests.support.layouts import bits
from tests.support.targets import HARDWARE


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
    for _ in range(200 if device.startswith("cuda") else 20):
        assert all(np.array_equal(bits(got), bits(want)) for got, want in zip(run(nk, arrays), first))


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
