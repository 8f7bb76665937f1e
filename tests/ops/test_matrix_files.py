"""Matrices come back from a file as they went in, a bad file is refused by name, and a failed save changes nothing."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import nkern as nk
from nkern import reference
from tests.support import DATA, children
from tests.support.checking import BF16, F16, F32, noise, on
from tests.support.matrices import INT8, Format, assert_same_matrix
from tests.support.targets import HARDWARE

VERSION_1 = DATA / "matrices-v1.safetensors"
VERSION_2 = VERSION_1.with_stem("matrices-v2")


@pytest.fixture
def matrices():
    return nk.load_matrices(VERSION_1)


@pytest.fixture
def path(tmp_path):
    """A file with `matrices` in it, alone in its folder."""
    return Path(shutil.copyfile(VERSION_1, tmp_path / "model.safetensors"))


def assert_holds(path, matrices, device="cpu"):
    loaded = nk.load_matrices(path, device=device)
    assert list(loaded) == list(matrices)
    for name, matrix in loaded.items():
        assert matrix.device == device
        assert_same_matrix(matrix, matrices[name])


def assert_unchanged(path):
    assert path.read_bytes() == VERSION_1.read_bytes()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_a_file_of_each_version_opens(stored):
    matrices = nk.load_matrices(stored)
    assert list(matrices) == ["head", "blocks.0/größe"]
    int8, nf4 = map(reference.dequantize, matrices.values())
    np.testing.assert_allclose(int8, [[1, -2, 0.5, 4, 0], [3, 0.25, -1, 2, -8]], atol=1e-6)
    np.testing.assert_allclose(nf4, [[0.88142, -2, 0.643721, 4, 0], [3, 0.238741, -1.050146, 2, -8]], atol=1e-6)


@pytest.mark.on(*HARDWARE)
def test_a_round_trip_from_and_to_each_device(device, path):
    weight = on(device, noise((67, 131)))
    matrices = {"z": INT8.quantize(weight), "a": Format(7).quantize(weight), "none": INT8.quantize(weight[:0])}
    nk.save_matrices(path, matrices)
    for destination in ("cpu", device):
        assert_holds(path, matrices, destination)


def test_parts_that_are_views(path):
    codes, scales = np.arange(24, dtype=np.uint8).reshape(4, 6), noise(12)
    matrices = {"": nk.Int8Matrix(codes.T, scales[::3], scales[:4], scales[::-2], np.broadcast_to(scales[0], 6))}
    nk.save_matrices(path, matrices)
    assert_holds(path, matrices)


def test_any_names_and_none(path, matrices):
    names = ["", "__metadata__", "a", "a.codes", 'a"\\\n\0', "\\n", "\n", "é", "\\xe9", "😀", "\ud83d\ude00", "\udc80"]
    for named in (dict.fromkeys(names, matrices["head"]), {}):
        nk.save_matrices(str(path), named)
        assert_holds(path, named)


def assert_refused(path, cause):
    with pytest.raises(ValueError, match=f"^load_matrices: {re.escape(str(path))} .*{re.escape(cause)}"):
        nk.load_matrices(path)


def test_a_file_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert_refused(path, "is truncated")


@pytest.mark.filterwarnings("error")
def test_any_flipped_bit_is_refused(path, matrices):
    nk.save_matrices(path, matrices)
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(whole):
            for changed in [byte ^ 1 << bit for bit in range(8)]:
                file.seek(place)
                file.write(bytes([changed]))
                assert_refused(path, "is damaged" if place >= header else "")
            file.seek(place)
            file.write(bytes([byte]))
    assert_holds(path, matrices)


def test_the_checksum_covers_the_index(path):
    nk.save_matrices(path, {"head": nk.quantize_nf4(noise((2, 100)), block_size=64)})
    path.write_bytes(path.read_bytes().replace(b'block_size\\": 64', b'block_size\\": 66'))
    assert_refused(path, "is damaged: its checksum is")


def test_other_files_are_refused(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(path, "is not a safetensors file")
    save_file({"weight": noise((2, 2))}, path)
    assert_refused(path, "was not written by save_matrices")
    with pytest.raises(FileNotFoundError, match="absent"):
        nk.load_matrices(path.parent / "absent")
    with pytest.raises(OSError, match=re.escape(path.parent.name)):
        nk.load_matrices(path.parent)


NF4_KEY = "blocks.0/gr\\xf6\\xdfe"

# A change to a file's tensors, metadata and index, and what the refusal says.
DAMAGE = [
    (lambda t, m, i: m.update({"nkern.version": "3"}), "has format version 3, expected at most 2; a newer nkern"),
    (lambda t, m, i: m.update({"nkern.version": "2"}), "is damaged: its checksum is"),
    (lambda t, m, i: m.update({"nkern.matrices": "{"}), "does not list matrices"),
    (lambda t, m, i: i.update(head=[]), "does not list matrices"),
    (lambda t, m, i: i.update({"\\": i["head"]}), "is not escaped"),
    (lambda t, m, i: i.pop("head"), "the tensor 'head.codes' belongs to no matrix"),
    (lambda t, m, i: t.pop("head.ry"), "in matrix 'head': ry is missing"),
    (lambda t, m, i: t.update({"head.mx": t["head.my"]}), "mx has shape (2,), expected (5,)"),
    (lambda t, m, i: t.update({"head.codes": t["head.codes"].ravel()}), "codes has shape (10,), expected 2 axes"),
    (lambda t, m, i: t.update({"head.codes": noise((2, 5))}), "codes is float32, expected uint8"),
    (lambda t, m, i: t.update({"head.rx": noise(5, F16)}), "rx is float16, expected"),
    (lambda t, m, i: t.update({"head.rx": noise(5, BF16)}), "rx is BF16, expected"),
    (lambda t, m, i: i["head"].update(shape=[5, 2]), "it is listed as {'format': 'int8', 'shape': [5, 2]}, but"),
    (lambda t, m, i: i["head"].update(format="int4"), "format is 'int4', expected"),
    (lambda t, m, i: i[NF4_KEY].update(shape=[2, 4096]), "codes has shape (2, 3), expected (2, 2048)"),
    (lambda t, m, i: i[NF4_KEY].update(shape="2x5"), "shape is '2x5', expected two sizes"),
    (lambda t, m, i: i[NF4_KEY].update(block_size=1), "absmax has shape (2, 3), expected (2, 5)"),
    (lambda t, m, i: i[NF4_KEY].update(block_size=0), "block_size is 0, expected a positive integer"),
    (lambda t, m, i: i[NF4_KEY].pop("block_size"), "block_size is None, expected"),
]


@pytest.mark.parametrize(("change", "cause"), DAMAGE, ids=[cause for _, cause in DAMAGE])
def test_a_damaged_file_is_refused(path, change, cause):
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        tensors, metadata = load_file(VERSION_1), file.metadata()
    index = json.loads(metadata.pop("nkern.matrices"))
    change(tensors, metadata, index)
    save_file(tensors, path, {"nkern.matrices": json.dumps(index)} | metadata)
    assert_refused(path, cause)


def test_bad_arguments_leave_the_old_file(path, matrices):
    for given, message in [
        (matrices["head"], "matrices is an Int8Matrix, expected a dict"),
        ({0: matrices["head"]}, "a name is an int, expected a str"),
        (matrices | {"dense": noise((2, 2))}, "'dense' is an ndarray, expected a quantised matrix"),
    ]:
        with pytest.raises(TypeError, match=f"^save_matrices: {message}"):
            nk.save_matrices(path, given)
    assert_unchanged(path)


def save_with_little_room(path):
    import resource

    import numpy as np

    import nkern as nk

    matrix = nk.NF4Matrix(np.ones((64, 512), np.uint8), np.ones((64, 16), np.float32), (64, 1024))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    try:
        nk.save_matrices(path, {"large": matrix})
    except OSError as error:
        return str(error)


def test_a_write_that_fails_halfway_leaves_the_old_file(path):
    pytest.importorskip("resource")
    assert str(path) in children.run(save_with_little_room, str(path), PYTHONDONTWRITEBYTECODE=1)
    assert_unchanged(path)


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nk.save_matrices(path, {})
    assert_unchanged(path)


def test_what_cannot_be_written_is_named(path, monkeypatch):
    for unfit, error in [(path.parent / "absent" / "model", FileNotFoundError), (path.parent, IsADirectoryError)]:
        with pytest.raises(error) as caught:
            nk.save_matrices(unfit, {})
        assert caught.value.filename == str(unfit)
    path.chmod(0o444)
    if os.access(path, os.W_OK):  # Root may write to anything.
        monkeypatch.setattr(os, "access", lambda *question: False)
    with pytest.raises(PermissionError, match=path.name):
        nk.save_matrices(path, {})
    assert_unchanged(path)


@pytest.mark.skipif(os.name != "posix", reason="modes and links are POSIX's")
def test_permissions_and_links_are_as_a_plain_write_leaves_them(path, matrices):
    link, new, plain = (path.parent / name for name in ("link", "new", "plain"))
    link.symlink_to(path.name)
    path.chmod(0o640)
    fewer = {"head": matrices["head"]}
    nk.save_matrices(link, fewer)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_holds(path, fewer)

    nk.save_matrices(new, fewer)
    plain.write_bytes(b"")
    assert new.stat().st_mode == plain.stat().st_mode
    assert set(path.parent.iterdir()) == {path, link, new, plain}


def test_a_matrix_file_whose_path_has_spaces(tmp_path):
    (folder := tmp_path / "Zoë's models").mkdir()
    matrix = nk.NF4Matrix(np.array([[0x21, 0xF3]], np.uint8), np.array([[2]], F32), (1, 4))
    nk.save_matrices(folder / "layer 1 (copy).safetensors", {"w": matrix})
    loaded = nk.load_matrices(str(folder / "layer 1 (copy).safetensors"))["w"]
    assert np.array_equal(nk.to_numpy(loaded.codes), matrix.codes)
