"""`load_gguf`, on files that the `gguf` package wrote and on damaged ones."""

import re
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

import nkern as nk
from tests.support.checking import BF16, F16, F32, noise
from tests.support.gguf_files import random_blocks, write
from tests.support.matrices import GGML, assert_same_matrix

pytestmark = pytest.mark.quick

METADATA = {"count": 3, "eps": 0.5, "on": True, "name": "é", "tokens": ["a", "", "▁b"], "nested": [[1, 2], [3]]}
THREE = {name: np.full(4, number, F32) for number, name in enumerate("abc")}


@pytest.fixture
def path(tmp_path):
    return write(
        tmp_path / "model.gguf", {"norm": noise((8,)), "head": (random_blocks("q4_0", (8, 64)), "q4_0")}, METADATA
    )


def assert_refused(path, cause, named=None):
    with pytest.raises(ValueError, match=f"^load_gguf: cannot read {re.escape(str(named or path))}: .*{cause}"):
        nk.load_gguf(path)


def patch(path, after, skipped, layout, *values):
    """Overwrite what lies so many bytes past the end of a name."""
    contents = bytearray(path.read_bytes())
    struct.pack_into(layout, contents, contents.index(after) + len(after) + skipped, *values)
    path.write_bytes(contents)


def test_every_type(device, tmp_path):
    dense = {dtype: (noise((2, 3, 5)) * 9).astype(dtype) for dtype in (F32, F16, BF16, "int32")}
    blocks = {format: (random_blocks(format, (3, 512)), format) for format in GGML}
    stored = dense | {BF16: (dense[BF16].view(np.uint8), "bf16")} | blocks
    tensors, metadata = nk.load_gguf(write(tmp_path / "model.gguf", stored, METADATA), device=device)
    assert repr(metadata) == repr({"general.architecture": "llama", **METADATA})
    assert list(tensors) == list(stored) and all(tensor.device == device for tensor in tensors.values())
    for dtype, values in dense.items():
        assert type(tensors[dtype]) is nk.Array and tensors[dtype].dtype == dtype
        assert np.array_equal(nk.to_numpy(tensors[dtype]), values)
    for format in GGML:
        assert_same_matrix(tensors[format], nk.BlockMatrix(*blocks[format]))


def test_experts_are_rows_of_one_matrix(tmp_path):
    blocks = random_blocks("q8_0", (6, 32))
    tensors, _ = nk.load_gguf(write(tmp_path / "model.gguf", {"experts": (blocks.reshape(2, 3, -1), "q8_0")}))
    assert_same_matrix(tensors["experts"], nk.BlockMatrix(blocks, "q8_0"))


def test_a_dense_tensor_is_a_read_only_view_of_the_file(path):
    norm = nk.to_numpy(nk.load_gguf(path)[0]["norm"])
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(norm.tobytes()))
        file.write(np.float32(7).tobytes())
    assert norm[0] == 7 and not norm.flags.writeable


def test_a_token_that_is_not_utf8_keeps_its_bytes(path):
    path.write_bytes(path.read_bytes().replace("▁b".encode(), b"\xe2\x96ab"))
    assert nk.load_gguf(path)[1]["tokens"][2].encode(errors="surrogateescape") == b"\xe2\x96ab"


def test_a_split_file(tmp_path):
    write(tmp_path / "model.gguf", THREE, {"count": 3}, split_max_tensors=3, small_first_shard=True)
    first, second = sorted(tmp_path.iterdir())
    tensors, metadata = nk.load_gguf(first)
    assert {name: nk.to_numpy(x).tolist() for name, x in tensors.items()} == {n: x.tolist() for n, x in THREE.items()}
    assert (metadata["count"], metadata["split.no"], first.name) == (3, 0, "model-00001-of-00002.gguf")
    assert_refused(second, "it is part 2 of 2, expected the first")
    patch(first, b"split.tensors.count", 4, "<i", 4)
    assert_refused(first, "its parts hold 3 tensors, expected 4")
    second.write_bytes(second.read_bytes()[:-20])
    assert_refused(first, "cut short: tensor 'c'", second)
    second.write_bytes(first.read_bytes())
    assert_refused(first, "which its name contradicts", second)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        nk.load_gguf(first)


def test_a_file_cut_anywhere(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(path, "not a GGUF file" if length < 4 else "cut short")
    assert_refused(path, "tensor 'head' needs")


def test_a_big_endian_file(tmp_path):
    assert_refused(write(tmp_path / "model.gguf", THREE, endianess=gguf.GGUFEndian.BIG), "big-endian")


DAMAGE = {
    "not a GGUF file": (b"", 0, "4s", b"PK\3\4"),
    "version 9": (b"GGUF", 0, "<I", 9),
    f"claims {2**62} tensors": (b"GGUF", 4, "<Q", 2**62),
    f"claims {2**64 - 1} keys": (b"GGUF", 12, "<Q", 2**64 - 1),
    "cut short: its header": (b"GGUF", 20, "<Q", 2**64 - 1),
    r"header claims \d+ bytes": (b"tokens", 16, "<Q", 2**28),
    f"claims {2**24} entries in lists": (b"tokens", 4, "<IQ", 0, 2**24),
    "99 is not a valid GGUFValueType": (b"tokens", 0, "<I", 99),
    "Duplicate tokens": (b"\xe2\x96\x81b", 8, "6s", b"tokens"),
    "tensor 'head' has type q2_k, expected one of f32": (b"head", 20, "<I", 10),
    "tensor 'head' has type 999": (b"head", 20, "<I", 999),
    "tensor 'head' has rows of 48 weights, expected whole q4_0 blocks of 32": (b"head", 4, "<Q", 48),
    f"tensor 'head' claims an axis of {2**63}": (b"head", 4, "<QQ", 2**63, 0),
    "cut short: tensor 'head'": (b"head", 4, "<QQ", 2**31, 2**31),
    r"cut short: tensor 'head' needs 1\d{19} ": (b"head", 24, "<Q", 2**64 - 32),
    "tensor 'head' is at offset 33, expected a multiple of 32": (b"head", 24, "<Q", 33),
    "tensors 'norm' and 'head' overlap": (b"head", 24, "<Q", 0),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_header_is_refused_in_little_memory(path, cause):
    nk.load_gguf(path)
    patch(path, *DAMAGE[cause])
    with path.open("r+b") as file:
        file.truncate(1 << 29)  # A hole, so that the claims are not all past the end.
    tracemalloc.start()
    try:
        assert_refused(path, cause)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
