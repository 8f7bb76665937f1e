"""The quantisers on special weights, and the matrices that they return."""

import copy
import pickle

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.ir.formats import NF4_LEVELS
from tests.families.matmul import linear_slack
from tests.families.quantize import Quantize
from tests.support.checking import F32, F64, assert_close, check, noise, on
from tests.support.matrices import INT8, NF4, Format, assert_same_matrix, fetched
from tests.support.targets import HARDWARE, why_missing


def label(value):
    return getattr(value, "__name__", str(value))


both_formats = pytest.mark.parametrize("form", [INT8, NF4], ids=label)


def test_the_reference_on_matrices_worked_by_hand():
    wide = reference.quantize_int8(np.array([[1.0, 2, 8], [5, 3, 4]]))
    assert (wide.mx.tolist(), wide.my.tolist(), wide.rx.tolist()) == ([1, 2, 4], [0, 0], [4, 1, 4])
    assert wide.codes.tolist() == [[0, 0, 255], [255, 255, 0]]
    tall = reference.quantize_int8(np.array([[1.0, 5], [2, 3], [8, 4]]))
    assert (tall.my.tolist(), tall.mx.tolist(), tall.ry.tolist()) == ([1, 2, 4], [0, 0], [1, 0.25, 1])
    nf4 = reference.quantize_nf4(np.array([[-2.0, 0.5, 0, 3, -0.25]]), block_size=2)
    assert (nf4.codes.tolist(), nf4.absmax.tolist()) == ([[0xA0, 0xF7, 0x00]], [[2, 3, 0.25]])


@pytest.mark.on(*HARDWARE)
def test_nf4_keeps_its_own_levels(device):
    weight = np.outer([4, 0.5], np.resize(NF4_LEVELS, 128)).astype(F32)
    assert np.array_equal(nk.to_numpy(nk.dequantize(nk.quantize_nf4(on(device, weight)))), weight)


DEGENERATE = {
    "rows": [[0] * 8, [5] * 8, range(-22, -14)],
    "a constant column": [[3, 1, -2], [3, 0, 4], [3, 7, 1], [3, -5, 2]],
    "one number": [[-2.5]],
    "one row": [[1, -2, 3]],
    "one column": [[1], [-2], [3]],
}


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("rows", DEGENERATE.values(), ids=DEGENERATE)
def test_degenerate_matrices(device, rows):
    weight = np.array(rows, F32)
    int8 = INT8.quantize(on(device, weight)).to("cpu")
    assert all(np.isfinite(part).all() for part in fetched(int8))
    assert np.abs(reference.dequantize(int8) - weight).max() < 0.1
    check(Quantize(NF4, weight.shape), device, {"weight": weight})


@pytest.mark.on(*HARDWARE)
def test_a_matrix_of_zeros(device):
    int8, nf4 = (form.quantize(nk.zeros((67, 131), device=device)) for form in (INT8, NF4))
    assert not any(part.any() for part in fetched(int8))
    assert not nk.to_numpy(nf4.absmax).any() and (nk.to_numpy(nf4.codes)[:, :-1] == 0x77).all()
    for matrix in (int8, nf4):
        assert not nk.to_numpy(nk.dequantize(matrix, out=on(device, noise((67, 131))))).any()


@pytest.mark.on(*HARDWARE)
@both_formats
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_codes_do_not_depend_on_the_weights_size(device, form, scale):
    weight = noise((67, 131))
    usual, scaled = (form.quantize(on(device, weight * factor)) for factor in (1, scale))
    assert fetched(usual)[0].any() and np.array_equal(fetched(scaled)[0], fetched(usual)[0])


@pytest.mark.on(*HARDWARE)
@both_formats
@pytest.mark.parametrize("shape", [(0, 131), (67, 0), (0, 0)], ids=str)
def test_an_empty_matrix(device, form, shape):
    matrix = form.quantize(nk.zeros(shape, device=device))
    assert matrix.shape == nk.dequantize(matrix).shape == shape


@pytest.mark.on(*HARDWARE)
@both_formats
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_weight_is_refused(device, form, value):
    for shape, place in [((67, 131), (0, 0)), ((67, 131), (66, 130)), ((131, 67), (50, 33))]:
        weight = noise(shape)
        weight[place] = value
        with pytest.raises(ValueError, match=r"quantize_\w+: weight holds NaN, infinity"):
            form.quantize(on(device, weight))


@pytest.mark.on("cpu", "cuda")
def test_float64_is_float32_widened(device):
    matrix = nk.quantize_nf4(on(device, noise((67, 131))))
    wide = nk.to_numpy(nk.dequantize(matrix, dtype=F64))
    assert wide.dtype == F64
    assert_close(nk.dequantize(matrix), reference.dequantize(matrix.to("cpu")))
    assert np.array_equal(wide, nk.to_numpy(nk.dequantize(matrix)))


@pytest.mark.on(*HARDWARE)
@both_formats
def test_a_matrix_gives_the_same_products_on_every_device(device, form):
    x, matrix = noise((3, 131), seed=1), form.quantize(on(device, noise((67, 131))))
    assert matrix.to(device) is matrix
    on_host = matrix.to("cpu")
    for other in (target for target in HARDWARE if not why_missing(target)):
        moved = matrix.to(other)
        assert moved.device.startswith(other)
        assert_same_matrix(moved, matrix)
        assert_close(nk.linear(on(other, x), moved), reference.linear(x, on_host), slack=linear_slack(x, on_host))


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("form", [INT8, Format(7)], ids=label)
def test_pickles_copies_and_a_second_run_have_the_same_bits(device, form):
    weight = on(device, noise((67, 131)))
    matrix = form.quantize(weight)
    assert fetched(matrix)[0].any()
    for twin in (pickle.loads(pickle.dumps(matrix)), copy.deepcopy(matrix), form.quantize(weight)):
        assert twin.device == device and twin.codes is not matrix.codes
        assert_same_matrix(twin, matrix)


def test_ops_take_a_subclass_of_a_matrix():
    class Tagged(nk.NF4Matrix):
        pass

    matrix, x = nk.quantize_nf4(noise((4, 64))), noise((2, 64))
    tagged, weights = Tagged(matrix.codes, matrix.absmax, matrix.shape), reference.dequantize(matrix)
    assert_close(nk.linear(x, tagged), reference.linear(x, matrix), slack=linear_slack(x, matrix))
    assert_close(nk.dequantize(tagged), weights)
    assert_close(nk.take(tagged, [3, 0]), weights[[3, 0]])
