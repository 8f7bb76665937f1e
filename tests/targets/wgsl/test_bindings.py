"""Arrays larger than a binding, and ops with many operands."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.wgsl.runtime import pipelines
from tests.families.rope import Rope
from tests.support import fused
from tests.support.checking import F16, F32, A, Case, assert_close, check, noise
from tests.support.layouts import flipped, packed, shifted, stepped, transposed
from tests.support.webgpu import WINDOW, assert_cut_into_windows

pytestmark = pytest.mark.on("webgpu")


def test_the_most_operands_fit_in_eight_buffers(device):
    check(Case("fused_add_layer_norm_bwd", (9, 20000), grad_pre_norm=A()), device)


@pytest.mark.parametrize(
    "case",
    [
        Case("silu_mul", (100_003,), F16, shifted),
        Case("silu_mul", (300, 200), F32, flipped, out="a"),
        Case("copy", (300, 500), F32, transposed, out=A(F16, layout=packed)),
        Case("add", (3, 40, 700), b=A(shape=(40, 1))),
        Case("take", (900, 200), indices=A("int64", (400,))),
        Case("take", (900, 200), F32, transposed, indices=A("int32", (40,))),
        Case("take", (3, 50_000), indices=A("uint8", (4,))),
        Rope("rope", (2, 50, 3, 64), cos=A(shape=(3000, 32)), positions=A("int64", (2, 50)), out="x"),
        Case("rms_norm", (300, 200), F32, flipped),
        Case("softmax", (5, 7, 30, 200), mask=A(shape=(5, 1, 30, 200))),
        Case("softmax", (300, 200), axis=0),
        Case("softmax", (30_000,), F32, stepped),
        Case("layer_norm", (3, 70_001), out="x"),
        Case("layer_norm_bwd", (333, 200)),
        Case("rms_norm_bwd", (3, 50_000), F16),
        Case("group_norm", (2, 6, 70, 301), num_groups=2),
        Case("group_norm_bwd", (2, 6, 70, 301), num_groups=2),
        Case("group_norm_bwd", (32, 8, 3000), num_groups=8),
        Case("group_norm_bwd", (2, 8, 3000), num_groups=8, weight=None, bias=None),
        Case("group_norm_bwd", (333, 600), num_groups=3),
        Case("group_norm_bwd", (333, 600), num_groups=3, weight=None),
    ],
    ids=str,
)
def test_arrays_larger_than_a_binding(device, bindings, case):
    check(case, device)
    assert_cut_into_windows(bindings)


@pytest.mark.parametrize("shape", [(333, 200), (3, 70_001)], ids=str)
def test_a_fused_gradient_larger_than_a_binding(device, bindings, shape):
    x, grad, weight, _ = fused.gated_arguments(shape)
    found = fused.layer_norm.bwd(*fused.placed((grad, x, weight, weight), device))
    for got, want in zip(found, reference.layer_norm_bwd(grad, x, weight, weight), strict=True):
        assert_close(got, want)
    assert max(bindings) <= WINDOW + pipelines.BINDING_SLACK


def test_a_table_in_bands_still_gives_nan_out_of_range(device, bindings):
    table, indices = noise((900, 200)), np.array([899, -1, 0, 900, 1 << 32, 450])
    got = nk.take(nk.asarray(table, device=device), nk.asarray(indices, device=device))
    assert_close(nk.to_numpy(got), np.where(((indices >= 0) & (indices < 900))[:, None], table[indices % 900], np.nan))


def test_an_array_beyond_the_adapters_own_window(device, gpu):
    rows = gpu.max_binding_size // 4096 + 2
    if rows * 4096 > gpu.largest:
        pytest.skip("this adapter's buffers are no larger than its window")
    x, ends = nk.zeros((rows, 1024), device=device), noise((2, 1024))
    nk.copy(ends, out=x[:: rows - 1])
    nk.softmax(x, out=x)
    want = reference.softmax(np.concatenate([ends, np.zeros((2, 1024))]))
    assert_close(nk.to_numpy(nk.take(x, [0, rows - 1, rows - 2, rows // 2])), want)
