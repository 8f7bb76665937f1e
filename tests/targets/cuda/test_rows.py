"""The ways in which a row's columns go to threads, and in which sums over rows are written."""

import numpy as np
import pytest

from tests.support.checking import BF16, F16, F32, F64, A, Case, check, with_gradients
from tests.support.layouts import channels_last, column_major, packed, ragged, shifted, stepped, transposed

SMALL = [
    Case("fused_add_layer_norm", (4, 301), BF16, residual=A(layout=shifted), weight=A(F32), out=("x", A())),
    Case("group_norm_bwd", (1, 12, 4, 4), BF16, channels_last, num_groups=1, grad=A(layout=packed)),
    Case("group_norm_bwd", (1, 192), BF16, num_groups=3),
    Case("add", (12, 24), BF16, a=A(layout=transposed), out=A(F32)),
]

RAGGED = [
    *(Case(op, (11, 50257), BF16) for op in ("layer_norm", "fused_add_rms_norm", "softmax_bwd")),
    *(Case("fused_add_rms_norm", (3, width), BF16) for width in (151936, 151937)),
    Case("rms_norm", (11, 50257), F32, weight=A(BF16, layout=shifted)),
    Case("layer_norm", (9, 1027), F16, ragged, bias=A(layout=stepped)),
    Case("softmax", (9, 4096), F16, shifted, mask=A(shape=(9, 1))),
    Case("softmax", (3, 2**20 + 1), BF16),
    Case("sum", (9, 50257), BF16, axis=1),
    Case("group_norm", (5, 21, 7, 7), BF16, num_groups=3),
]

FOLDED = [
    case
    for op in with_gradients("group_norm")
    for case in (
        Case(op, (2, 32, 32, 320), BF16, num_groups=32, channels_last=True),
        Case(op, (70, 8, 8, 32), F16, num_groups=4, channels_last=True),
        Case(op, (3, 12, 7, 7), F64, channels_last, num_groups=4),
        Case(op, (3, 64, 40, 40), F32, channels_last, num_groups=2, out=A(layout=packed)),
    )
]

STACKED = [
    *(Case("copy", (3, 72, 40), dtype, column_major, out=A(layout=packed)) for dtype in (BF16, F32, F64)),
    Case("copy", (100, 136), F32, transposed, dtype=F16, out=A(F16, layout=packed)),
    Case("silu_mul", (132, 264), F16, out=A(layout=transposed)),
]

SUMS = [
    *(Case("layer_norm_bwd", shape, BF16) for shape in [(37, 48), (300, 1040), (9, 4104)]),
    Case("group_norm_bwd", (1, 128), BF16, num_groups=2),
    Case("layer_norm_bwd", (1, 4096), BF16, out=("x", "bias", "weight")),
    Case("layer_norm_bwd", (1, 200), F32, out=(A(), A(layout=stepped), A())),
    Case("rms_norm_bwd", (3, 24), BF16, weight=A(F32)),
    Case("rms_norm_bwd", (1, 40_000), F16),
]


@pytest.mark.on("simulator", "cuda")
@pytest.mark.parametrize("case", SMALL, ids=str)
def test_small(device, case):
    check(case, device)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("case", RAGGED + FOLDED + STACKED + SUMS, ids=str)
def test_large(device, case):
    check(case, device)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("op", with_gradients("cross_entropy"))
@pytest.mark.parametrize("classes", [301, 50257])
def test_labels_on_either_side_of_a_ragged_rows_edges(device, op, classes):
    case = Case(op, (120, classes), BF16, reduction="none")
    check(case, device, case.inputs() | {"target": np.arange(-30, 90) % classes})
