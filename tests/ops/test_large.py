"""Arrays past what 32 bits can index, and past what WebGPU can hold."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.core import registry
from tests.families.matmul import linear_slack
from tests.support.checking import F16, assert_close, noise, on

ROWS, WIDTH = 2**21 + 2, 1024
MARKED = slice(None, None, ROWS - 1)
"""The first row and the last, whose elements lie past 2**31."""


def past_32_bits(test):
    return pytest.mark.thorough(pytest.mark.on("cpu", "cuda")(test))


@pytest.fixture
def ends():
    return noise((2, WIDTH), F16)


@pytest.fixture
def x(device, ends):
    """Zeros, but for its marked rows."""
    array = nk.zeros((ROWS, WIDTH), dtype=F16, device=device)
    nk.copy(ends, out=array[MARKED])
    return array


@past_32_bits
@pytest.mark.parametrize("op", ["silu", "rms_norm", "softmax"])
def test_rows_in_place(x, ends, op):
    getattr(nk, op)(x, out=x)
    assert_close(x[MARKED], getattr(reference, op)(ends))
    assert_close(x[-2], getattr(reference, op)(np.zeros(WIDTH)))


@past_32_bits
def test_one_row(x, ends):
    row = x.reshape(-1)
    nk.rms_norm(row, eps=0, out=row)
    assert_close(x[MARKED], ends / np.sqrt(np.square(ends, dtype=float).sum() / x.size))


@past_32_bits
def test_a_sum_over_the_rows(device, x, ends):
    weight = noise(WIDTH, seed=1)
    _, d_weight = nk.rms_norm_bwd(x, x, on(device, weight), out=(x, None))
    for got, want in zip((x[MARKED], d_weight), reference.rms_norm_bwd(ends, ends, weight)):
        assert_close(got, want)


@past_32_bits
def test_take(x, ends):
    assert_close(nk.take(x, [ROWS - 1, 0]), ends[::-1])


@past_32_bits
def test_either_operand_of_a_product(device, x, ends):
    other = noise((3, WIDTH), F16, seed=1)
    want, slack = reference.linear(ends, other), linear_slack(ends, other)
    assert_close(nk.linear(x, on(device, other, F16))[MARKED], want, slack=slack)
    assert_close(nk.linear(on(device, other, F16), x).T[MARKED], want, slack=slack)


@pytest.mark.on("webgpu")
def test_more_than_the_largest_buffer_is_refused_with_the_limit(device):
    largest = registry.resolve(device).largest
    count = largest // 4 + 1
    for call in (
        lambda: nk.zeros(count, device=device),
        lambda: nk.asarray(np.broadcast_to(np.float32(1), 1000 * count), device=device),
        lambda: nk.take(nk.zeros((1, 2**20), device=device), [0] * (count // 2**20 + 1)),
    ):
        with pytest.raises(MemoryError, match=f"expected at most {largest}"):
            call()
