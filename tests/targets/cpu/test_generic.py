"""The CPU's maps, rows and scans on a processor with no AVX, no FMA and no instructions for float16."""

import platform

import pytest

from tests.support import children

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="other processors have no lesser instruction set"
)


def check_cases(thorough):
    from nkern.cpu.params import host
    from tests.support import cases
    from tests.support.checking import BF16, F16, A, Case, check
    from tests.support.layouts import ragged

    assert not host.CONVERTS_HALVES
    few = [
        Case("gelu_mul_bwd", (5, 37), F16, ragged, grad=A(BF16)),
        Case("fused_add_layer_norm", (5, 201), F16),
        Case("softmax", (3, 200), F16, scale=0.3, mask=A()),
    ]
    many = [
        case for case in cases.CASES if case.size < 20_000 and (case in cases.EVERY_OP or case.dtype in (F16, BF16))
    ]
    for case in many if thorough else few:
        check(case, "cpu")


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["few", "many"])
def test_cases(thorough):
    children.run(check_cases, thorough, NUMBA_CPU_NAME="generic")
