"""The models' fused steps, against float64."""

import re

import numpy as np
import pytest

import nkern as nk
from nkern.ops.recurrence import fused
from tests.support.checking import F16, F32
from tests.support.rwkv_checkpoints import HEAD_SIZE, HEADS
from tests.support.rwkv_steps import OPS, THOROUGH, Step


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("dtype", "heads", "size"),
    [(F32, HEADS, HEAD_SIZE), *(pytest.param(*case, marks=pytest.mark.thorough) for case in THOROUGH)],
)
def test_values(device, op, dtype, heads, size):
    step = Step(op, dtype, heads, size)
    step.check(step.inputs(), device)


def test_a_head_without_keys_gives_zeros(device):
    step = Step("v7_inputs", F32, HEADS, HEAD_SIZE)
    inputs = step.inputs()
    inputs["rkv"][2, 1, 1] = 0
    step.check(inputs, device)


@pytest.mark.parametrize("op", OPS)
def test_nan_spoils_only_its_own_head(device, op):
    step = Step(op, F32, HEADS, HEAD_SIZE)
    inputs = step.inputs()
    first = next(iter(inputs.values()))
    first[(1,) * first.ndim] = np.nan
    step.check(inputs, device)


def test_a_stack_of_the_wrong_depth_is_refused():
    inputs = Step("v7_inputs", F32, HEADS, HEAD_SIZE).inputs()
    with pytest.raises(nk.ShapeError, match="v7_inputs: rkv has shape"):
        fused.v7_inputs(**inputs | {"rkv": inputs["rkv"][:, :2]})


@pytest.mark.compiles
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.thorough), 90], ids="sm_{}".format)
@pytest.mark.parametrize("op", OPS)
def test_compiles_to_registers_and_no_calls(op, capability):
    pytest.importorskip("numba.cuda.cudadrv.nvvm", reason="numba-cuda is not installed")
    from tests.support.ptx import compiled

    (ptx,) = compiled(Step(op, F16, 64, 64), capability)
    assert "st.global" in ptx
    assert not re.search(r"\.local\b|\bcall\b", ptx)
