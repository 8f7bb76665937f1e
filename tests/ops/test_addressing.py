"""Offsets, strides and alignments that kernels are known to get wrong, with the answers written out."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import F16, assert_close, assert_reads, noise, on
from tests.support.layouts import Placed, shifted
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.quick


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
