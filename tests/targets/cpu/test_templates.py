"""Few cases that reach every template and decoder of the CPU: those that `scripts/test-arm` runs."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families import attention, recurrence
from tests.families.loss import EVERYTHING, Loss
from tests.families.matmul import FUSED, Linear, Matmul
from tests.families.quantize import Dequantize, Quantize
from tests.families.rope import LOOKED_UP, Q, Rope
from tests.families.sample import Sample
from tests.support import fused
from tests.support.checking import BF16, F16, F32, F64, A, Case, assert_close, check, noise
from tests.support.layouts import column_major, ragged, stepped, transposed
from tests.support.matrices import GGML, INT8, NF4
from tests.support.planning import only_planning, planned_only, templates_of

pytestmark = [pytest.mark.thorough, pytest.mark.on("cpu")]

CASES = [
    Case("gelu_mul_bwd", (5, 37), F16, ragged, grad=A(BF16)),
    Case("softplus", (5, 37), F64, stepped),
    Case("copy", (70, 131), BF16, transposed, out=A(F16, layout=ragged)),
    Case("take", (11, 37), F16, indices=A("int32", (7,))),
    Case("layer_norm_bwd", (300, 201), BF16),
    Case("softmax", (5, 37, 19), axis=1),
    Loss("cross_entropy", (3, 2**18 + 5), BF16, **EVERYTHING),
    Rope("rope", Q, BF16, interleaved=True, **LOOKED_UP),
    Sample((50, 1001), top_p=0.9, top_k=40),
    Linear((1, 67, 331), F16, activation="silu", **FUSED),
    Linear((7, 67, 331), BF16),
    Linear((271, 131, 301)),
    Linear((70, 131, 301), BF16),
    Matmul((2, 3, 67), (2, 67, 133)),
    Matmul((2, 9, 67), (2, 67, 133), BF16),
    Matmul((49, 67), (67, 133), F16, column_major),
    *(Linear((rows, 67, 131), weight=form) for rows, form in [(3, INT8), (1, NF4)]),
    *(Linear((rows, 67, 768), weight=GGML[name]) for rows, name in [(1, "q4_k"), (7, "q6_k"), (30, "q5_0")]),
    Dequantize(GGML["q8_0"], (67, 96)),
    Quantize(NF4, (67, 131)),
    *attention.both((2, 70, 100), attention.HEADS, causal=True),
    *attention.cached((2, 1), [3000, 100], attention.HEADS, BF16),
    *(recurrence.usual(op) for op in ("token_shift", recurrence.V4, recurrence.V7)),
    recurrence.bwd(recurrence.V7),
]


def test_the_cases_reach_every_template(device):
    with only_planning("cpu") as (_, found):
        for case in CASES:
            planned_only(check, case, device)
    assert sorted(templates_of("cpu") - found) == []


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(device, case):
    check(case, device)


def test_a_fused_function(device):
    fused.check(fused.softmax, [noise((3, 201))], device)
    fused.check(fused.curves, [np.abs(noise((3, 201)))], device)


def test_a_replayed_graph(device):
    x, weight = noise((271, 301), F32), noise((301, 301), seed=1) / 30
    with nk.capture(device) as graph:
        hidden = nk.linear(x, weight)
        y = nk.linear(hidden, weight)
    graph.replay()
    assert_close(hidden, reference.linear(x, weight))
    assert_close(y, reference.linear(hidden, weight))
