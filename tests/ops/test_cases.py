"""Every op on every target, against the float64 reference."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.ir.schema import OPS
from tests.support.cases import EVERY_OP, QUICK, cases_for
from tests.support.checking import BF16, F16, F32, assert_close, check, check_twice


@pytest.mark.listed.with_args(cases_for, quick=QUICK)
def test_case(target, device, case):
    (check if target == "simulator" else check_twice)(case, device)


@pytest.mark.quick
def test_every_op_has_a_case_and_a_reference():
    ops = {op.name for op in OPS.values()}
    assert {case.op for case in EVERY_OP} == ops
    assert ops & set(nk.__all__) <= set(dir(reference))


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_the_comparison_passes_one_rounding_and_no_more(dtype):
    want = np.random.default_rng(0).normal(0, 1e-2, 1000)
    assert_close(want.astype(dtype), want)
    for wrong in (0 * want, want * (1 + 1e-4), np.where(want == want.max(), np.nan, want)):
        with pytest.raises(AssertionError):
            assert_close(wrong.astype(dtype), want)
