"""Every op on every target, against the float64 reference."""

import numpy as np
import pytest

from nkern import reference
from tests.support.cases import EVERY_OP, PUBLIC_OPS, cases_for
from tests.support.checking import BF16, F16, F32, assert_close, check, check_twice
from tests.support.product_cases import PRODUCTS
from tests.support.rope_cases import CASES as ROPES
from tests.support.scan_cases import CASES as SCANS


@pytest.mark.listed.with_args(cases_for)
def test_case(target, device, case):
    (check if target == "simulator" else check_twice)(case, device)


def test_every_op_has_a_case_and_a_reference():
    ops = set(PUBLIC_OPS)
    # Matrices and tokens are checked in tests/ops/test_quantize.py and tests/ops/test_sample.py.
    listed = {case.op for case in EVERY_OP + PRODUCTS + SCANS + ROPES} - {"token_shifts"}
    assert listed | {"quantize_int8", "quantize_nf4", "sample"} == ops
    assert ops <= set(dir(reference))


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_the_comparison_passes_one_rounding_and_no_more(dtype):
    want = np.random.default_rng(0).normal(0, 1e-2, 1000)
    assert_close(want.astype(dtype), want)
    for wrong in (0 * want, want * (1 + 1e-4), np.where(want == want.max(), np.nan, want)):
        with pytest.raises(AssertionError):
            assert_close(wrong.astype(dtype), want)
