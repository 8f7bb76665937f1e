"""BlockMatrix, with the `gguf` package as the oracle."""

import pickle

import gguf
import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.gguf_files import ggml_type, random_blocks
from tests.support.matrices import GGML, assert_same_matrix, seeded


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
