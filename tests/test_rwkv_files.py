"""Loading checkpoints, and refusing files that are not."""

import argparse
import io
import sys

import numpy as np
import pytest

import nkern as nk
from nkern import rwkv
from nkern.rwkv.geometry import Geometry
from nkern.rwkv.model import from_tensors
from tests import children
from tests.rwkv_checkpoints import checkpoint, error_of, model_of, prompts, saved

PROMPTS = prompts(21, 5, 14)


@pytest.fixture(params=[".safetensors", ".pth"])
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_file_of_each_dtype_loads(path, dtype):
    tensors = {name: x.astype(dtype) for name, x in checkpoint("7").items()}
    assert rwkv.load(saved(tensors, path)).dtype == dtype
    widened = rwkv.load(path, dtype="float32")
    path.write_bytes(bytes(path.stat().st_size))  # The model must not lie in the file's mapping.
    expected = from_tensors({name: x.astype(np.float32) for name, x in tensors.items()}, "cpu").forward(PROMPTS)
    assert error_of(widened.forward(PROMPTS), expected) == 0


def test_torchs_oldest_format_and_parameters_load(tmp_path):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in checkpoint("4").items()}
    torch.save(tensors, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert error_of(rwkv.load(tmp_path / "old.pth").forward(PROMPTS), model_of("4", "cpu").forward(PROMPTS)) == 0


@pytest.mark.parametrize("kept", [0, 5, 200, 100_000, -1])
def test_a_file_that_is_cut_short(path, kept):
    path.write_bytes(saved(checkpoint("7"), path).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{path.name} is cut short"):
        rwkv.load(path)


@pytest.mark.parametrize(("version", "name"), [("4", "head.weight"), ("5.2", "blocks.0.att.gate.weight")])
def test_a_file_that_lacks_a_tensor(path, version, name):
    with pytest.raises(ValueError, match=f"{path.name} lacks the tensor {name}, which RWKV-{version[0]} needs"):
        rwkv.load(saved({key: x for key, x in checkpoint(version).items() if key != name}, path))


@pytest.mark.parametrize("version", ["4", "5.0", "5.2", "6", "7"])
def test_whichever_tensor_is_missing_is_named(version):
    tensors = checkpoint(version)
    for name in set(tensors) - {f"blocks.0.att.{name}" for name in ("v0", "v1", "v2")}:
        with pytest.raises(ValueError, match=f"lacks the tensor {name},"):
            from_tensors({key: x for key, x in tensors.items() if key != name}, "cpu")


def test_a_tensor_of_the_wrong_shape(path):
    name, tensors = "blocks.1.ffn.value.weight", checkpoint("6")
    with pytest.raises(ValueError, match=rf"has {name} of shape \(256, 64\), expected \(64, 256\)"):
        rwkv.load(saved(tensors | {name: tensors[name].T.copy()}, path))


def test_files_that_are_not_rwkv(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        rwkv.load(path)
    with pytest.raises(ValueError, match=r"is not RWKV: it has tensors such as wte\.weight"):
        rwkv.load(saved({"wte.weight": np.ones((2, 2), np.float32)}, path))
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"neither a \.safetensors nor a \.pth file"):
        rwkv.load(path)


def test_a_pth_may_hold_only_weights(tmp_path):
    pytest.importorskip("torch").save({"options": argparse.Namespace()}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="holds more than tensors"):
        rwkv.load(tmp_path / "model.pth")


def test_a_pth_says_what_to_install(tmp_path, monkeypatch):
    path = saved(checkpoint("4"), tmp_path / "model.pth")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        rwkv.load(path)


def test_tensors_that_go_unused_are_reported():
    with pytest.warns(UserWarning, match=r"ignores, such as blocks\.0\.ffn\.s1"):
        from_tensors(checkpoint("7") | {"blocks.0.ffn.s1": np.ones(3, np.float32)}, "cpu")


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [("dtype", "float64", nk.DTypeError), ("quantize", "int4", ValueError), ("group_norm_eps", -1, ValueError)],
)
def test_bad_options(option, value, error):
    with pytest.raises(error, match=f"{option} is '?{value}"):
        from_tensors(checkpoint("7"), "cpu", **{option: value})


def test_a_terminal_shows_the_progress(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    from_tensors(checkpoint("4"), "cpu")
    assert "Loading:   0%|" in terminal.getvalue()


def growth_while_loading(small, large):
    from pathlib import Path

    from nkern import rwkv

    def kilobytes(field):
        return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])

    rwkv.load(small)
    before = kilobytes("VmRSS")
    rwkv.load(large)
    return 1024 * (kilobytes("VmHWM") - before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_model(path):
    shapes = Geometry(4, layers=12, vocabulary=4096, width=512, inner=512, hidden=2048).shapes()
    large = saved({name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}, path)
    growth = children.run(growth_while_loading, str(saved(checkpoint("4"), path.with_stem("small"))), str(large))
    assert 0.9 < growth / large.stat().st_size < 1.4
