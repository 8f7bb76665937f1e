"""`log_softmax` on ONNX's cases."""

import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import assert_close, on
from tests.support.onnx_cases import onnx_cases
from tests.support.targets import HARDWARE


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("case", onnx_cases("LogSoftmax"), ids=str)
def test_onnxs_log_softmax(device, case):
    (x,), (y,) = case.inputs, case.outputs
    assert_close(y, reference.log_softmax(x, **case.attributes), "ONNX's answer")
    assert_close(nk.log_softmax(on(device, x), **case.attributes), y)
