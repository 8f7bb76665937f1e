"""BlockMatrix, with the `gguf` package as the oracle."""

import pickle

import gguf
import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import BF16, F32, assert_close, noise, on
from tests.support.gguf_files import ggml_type, random_blocks
from tests.support.matrices import GGML, assert_same_matrix, seeded, some_formats
from tests.support.targets import HARDWARE


@pytest.mark.quick
@pytest.mark.parametrize("format", GGML)
def test_planes_stand_for_exactly_ggmls_values(format):
    blocks = random_blocks(format, (700, 768))[::-1]
    matrix = nk.BlockMatrix(blocks, format)
    assert (matrix.format, matrix.shape, matrix.device) == (format, (700, 768), "cpu")
    assert blocks.nbytes <= matrix.nbytes <= 1.03 * blocks.nbytes
    assert np.array_equal(reference.dequantize(matrix).astype(np.float32), gguf.dequantize(blocks, ggml_type(format)))


@pytest.mark.parametrize("format", ["q4_0", "q5_k"])
def test_it_moves_and_is_stored(device, format, tmp_path):
    blocks = random_blocks(format, (3, 256))
    wanted, matrix = nk.BlockMatrix(blocks, format), nk.BlockMatrix(nk.asarray(blocks, device=device), format)
    nk.save_matrices(tmp_path / "matrices", {"w": matrix})
    loaded = nk.load_matrices(tmp_path / "matrices", device=device)["w"]
    for each in (matrix, wanted.to(device), pickle.loads(pickle.dumps(matrix)), loaded):
        assert type(each) is nk.BlockMatrix and each.device == device
        assert_same_matrix(each, wanted)


@pytest.mark.parametrize(("shape", "wanted"), [((0, 18), (0, 32)), ((3, 0), (3, 0))])
def test_no_blocks(shape, wanted):
    assert nk.BlockMatrix(np.zeros(shape, np.uint8), "q4_0").shape == wanted


@pytest.mark.parametrize(
    ("blocks", "format", "error", "message"),
    [
        (np.zeros((2, 18), np.uint8), "q2_k", ValueError, "format is 'q2_k', expected one of q4_0, q4_1"),
        (np.zeros((2, 18), np.float32), "q4_0", nk.DTypeError, "blocks is float32, expected uint8"),
        (np.zeros((2, 19), np.uint8), "q4_0", ValueError, r"shape \(2, 19\), .* q4_0 blocks, which have 18 bytes"),
        (np.zeros(18, np.uint8), "q4_0", nk.ShapeError, r"blocks has shape \(18,\), expected rows"),
    ],
)
def test_bad_blocks(blocks, format, error, message):
    with pytest.raises(error, match=message):
        nk.BlockMatrix(blocks, format)


def test_a_matrix_is_frozen():
    with pytest.raises(AttributeError):
        seeded("q4_0", (2, 32)).format = "iq4_nl"


def awkward_weights():
    """Ties for the largest magnitude either way round, halves to round, zeros, and a block too small for a scale."""
    weight = noise((3000, 64)).astype(BF16).astype(F32)
    weight[0, [3, 9]], weight[1, [3, 9]], weight[2], weight[3] = (20, -20), (-20, 20), 0, 1e-40
    weight[4, :32] = [127, *np.arange(31) - 15.5]
    return weight


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantize_gives_ggmls_codes(device, format):
    weight = awkward_weights()
    matrix = nk.quantize(on(device, weight), format)
    assert matrix.device == device
    with np.errstate(all="ignore"):
        assert_same_matrix(matrix, nk.BlockMatrix(gguf.quantize(weight, ggml_type(format)), format))
    assert np.abs(reference.dequantize(matrix.to("cpu")) - weight)[5:].mean() < (0.02 if format == "q8_0" else 0.2)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantize_takes_any_view_and_refuses_bad_weights(format):
    weight = noise((64, 5)).astype(BF16).T
    assert_same_matrix(nk.quantize(weight, format), nk.quantize(weight.astype(F32, order="C"), format))
    assert [nk.quantize(np.ones(shape), format).shape for shape in [(0, 32), (3, 0)]] == [(0, 32), (3, 0)]
    for value in (np.nan, -np.inf, 1e8):
        weight[4, 40] = value
        with pytest.raises(ValueError, match="quantize: weight holds NaN, infinity or values too large"):
            nk.quantize(weight, format)
    with pytest.raises(nk.ShapeError, match=r"weight has shape \(5, 40\), expected \(N, a multiple of 32\)"):
        nk.quantize(weight[:, :40], format)
    with pytest.raises(nk.DTypeError, match="weight is int32"):
        nk.quantize(np.ones((2, 32), np.int32), format)
    with pytest.raises(ValueError, match="format is 'q4_k', expected one of int8, nf4, q8_0, q4_0"):
        nk.quantize(weight, "q4_k")


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("format", some_formats("int8", "q6_k"))
def test_take_reads_rows_and_nan_out_of_range(device, format):
    matrix = seeded(format, (11, 768))
    table, wanted = matrix.to(device), reference.dequantize(matrix)
    found = nk.take(table, [[3, 10, 3], [0, 1, 2]])
    assert found.dtype == F32
    assert_close(found, wanted[[[3, 10, 3], [0, 1, 2]]])
    assert nk.take(table, []).shape == (0, 768)
    with pytest.raises(IndexError, match="take: indices"):
        nk.take(table, [11])
    indices = on(device, np.zeros((2, 3)), "int64")
    with nk.capture(device) as graph:
        rows = nk.take(table, indices)
    nk.copy(np.array([[4, 11, -1], [5, 6, 7]]), out=indices)
    graph.replay()
    assert_close(rows, np.where([[[1], [0], [0]], [[1], [1], [1]]], wanted[[[4, 0, 0], [5, 6, 7]]], np.nan))
