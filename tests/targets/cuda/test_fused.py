"""Fused functions' CUDA kernels, compiled with no GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import nkern as nk
from tests.support.checking import BF16, F32, F64, noise
from tests.support.fused import gated_norm, softmax
from tests.support.ptx import assert_in_registers, compiled

pytestmark = pytest.mark.compiles


def listings(call, shape, dtype, capability=90):
    inputs = {"x": noise(shape, dtype), "row": noise(shape[-1], dtype), "labels": np.ones((shape[0], 1), "int64")}
    return compiled(SimpleNamespace(inputs=lambda: inputs, run=lambda arrays: call(**arrays)), capability)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "call",
    [lambda x, row, labels: gated_norm.bwd(x, x, x, row, 1e-6), lambda x, row, labels: softmax(x)],
    ids=["gated_norm_bwd", "softmax"],
)
def test_rows_stay_in_registers_and_move_sixteen_bytes_at_a_time(call):
    ptx = listings(call, (300, 4096), BF16)[0]
    assert "st.global.v4.b32" in ptx
    assert_in_registers(ptx)


@pytest.mark.parametrize(("dtype", "capability"), [(F32, 90), pytest.param(F64, 80, marks=pytest.mark.thorough)])
def test_every_ufunc_compiles(dtype, capability):
    @nk.fuse
    def every(x, row, labels):
        y = np.log(x) / np.log1p(row) - np.sin(x) * np.cos(x) + np.expm1(np.sqrt(abs(x))) ** np.sign(-x)
        return np.where(labels == 1, np.minimum(y, 0), np.exp(y)).max(-1), (x < y) | (x >= y)

    (ptx,) = listings(every, (3, 8), dtype, capability)
    assert ptx.count("st.global") >= 2
