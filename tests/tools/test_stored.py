"""What release 0.1 stored still opens, and the names that its programs use are still there."""

import inspect
import pickle

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support import DATA
from tests.support.checking import assert_close

pytestmark = pytest.mark.quick

WEIGHT = np.array([[1, 0, 1, 2], [0, -4, 2, 1]], np.float32)


def bare_signature(function):
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


@pytest.mark.parametrize("line", (DATA / "names-0.1.txt").read_text().splitlines(), ids=lambda line: line.split("(")[0])
def test_a_released_name_keeps_its_arguments(line):
    name, _, arguments = line.partition("(")
    assert name in nk.__all__
    if arguments:
        released = eval(f"lambda {arguments.removesuffix(')')}: None")
        now = bare_signature(getattr(nk, name)).parameters
        kept = [now[name] for name in now if name in inspect.signature(released).parameters]
        assert kept == list(inspect.signature(released).parameters.values())


def test_pickled_arrays_and_matrices():
    stored = pickle.loads((DATA / "arrays-0.1.pickle").read_bytes())
    assert stored["array"].dtype == "bfloat16"
    assert_close(stored["array"], WEIGHT)
    assert_close(nk.dequantize(stored["int8"]), reference.dequantize(reference.quantize_int8(WEIGHT)))
    assert_close(nk.dequantize(stored["nf4"]), reference.dequantize(reference.quantize_nf4(WEIGHT, 2)))
    assert (stored["seqs"].lengths, stored["seqs"].slots) == ((2, 1), (3, 0))


def test_a_pickled_patched_model():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    stored = torch.load(DATA / "patched-0.1.pt", weights_only=False)
    with nk.profile() as profile:
        assert_close(stored["model"](stored["x"]), stored["y"].numpy(), level=1)
    assert len(profile.events) == 6


def test_an_exported_program():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("nkern.torch")
    total, blended = torch.export.load(DATA / "exported-0.1.pt2").module()(torch.tensor(WEIGHT))
    y, z = reference.fused_add_rms_norm(WEIGHT + 0.5, WEIGHT * -2, WEIGHT[0], 0.25, weight_offset=1.0)
    y = reference.linear(reference.gelu_mul(y, z, "tanh"), WEIGHT, activation="silu")
    assert_close(total, [[1, 1]])
    assert_close(blended, 3 * y)


def test_the_schemas_that_exported_programs_name():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("nkern.torch")
    for line in (DATA / "schemas-0.1.txt").read_text().splitlines():
        assert str(getattr(torch.ops.nkern, line.removeprefix("nkern::").partition("(")[0]).default._schema) == line
