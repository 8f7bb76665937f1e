"""The models' fused steps on special inputs."""

import numpy as np
import pytest

import nkern as nk
from nkern.ops.recurrence import fused
from tests.families.rwkv import EVERY_OP, OPS, Step
from tests.support.checking import check
from tests.support.rwkv_checkpoints import HEAD_SIZE, HEADS


def test_a_head_without_keys_gives_zeros(device):
    step = Step("v7_inputs", HEADS, HEAD_SIZE)
    inputs = step.inputs()
    inputs["rkv"][2, 1, 1] = 0
    check(step, device, inputs)


@pytest.mark.parametrize("op", OPS)
def test_nan_spoils_only_its_own_head(device, op):
    step = next(case for case in EVERY_OP if case.op == op)
    inputs = step.inputs()
    first = next(iter(inputs.values()))
    first[(1,) * first.ndim] = np.nan
    check(step, device, inputs)


def test_a_stack_of_the_wrong_depth_is_refused():
    inputs = Step("v7_inputs", HEADS, HEAD_SIZE).inputs()
    with pytest.raises(nk.ShapeError, match="v7_inputs: rkv has shape"):
        fused.v7_inputs(**inputs | {"rkv": inputs["rkv"][:, :2]})
