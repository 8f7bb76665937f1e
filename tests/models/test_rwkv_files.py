"""Loading checkpoints, and refusing files that are not."""

import argparse
import io
import re
import sys
import zipfile

import numpy as np
import pytest

import nkern as nk
from nkern import rwkv
from nkern.models.files.checkpoints import Checkpoint
from nkern.models.rwkv.config import Config
from tests.support import children
from tests.support.models import error_of, growth_while_loading, prompts
from tests.support.rwkv_checkpoints import HEAD_SIZE, VERSIONS, checkpoint, from_tensors, model_of, saved, tuned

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


@pytest.mark.parametrize(
    ("version", "name"),
    [
        ("7", "blocks.0.ffn.s_emb.weight"),
        ("6", "blocks.1.att.key.lora_A"),
        ("4", "head_q.weight"),
        ("4", "blocks.0.att.time_state"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(version, name):
    with pytest.raises(ValueError, match=f"has the tensor {name}, which plain RWKV-{version} does not use"):
        from_tensors(checkpoint(version) | {name: np.ones((4, 64), np.float32)}, "cpu")


def test_a_count_of_steps_is_ignored(path):
    model = rwkv.load(saved(checkpoint("7") | {"step": np.array(5)}, path))
    assert error_of(model.forward(PROMPTS), model_of("7", "cpu").forward(PROMPTS)) == 0


def test_a_tuned_state_must_be_whole_and_with_its_model():
    tensors, name = tuned("6"), "blocks.1.att.time_state"
    with pytest.raises(ValueError, match=f"lacks the tensor {name}"):
        from_tensors({key: x for key, x in tensors.items() if key != name}, "cpu")
    with pytest.raises(ValueError, match="holds only a tuned state"):
        from_tensors({key: x for key, x in tensors.items() if key.endswith("time_state")}, "cpu")


def test_weights_that_are_integers(path):
    with pytest.raises(ValueError, match=r"head\.weight in .* is (I8|torch\.int8), expected float32"):
        rwkv.load(saved(checkpoint("7") | {"head.weight": np.ones((256, 64), np.int8)}, path))


def converted(tensors, spreads=True, transposes="w1|w2|a1|a2|g1|g2|v1|v2|time_state"):
    """What web-rwkv's converter makes of them."""
    found, gated = {}, "blocks.0.att.gate.weight" in tensors
    for name, x in tensors.items():
        if spreads and gated and x.ndim == 1 and name.endswith(("time_decay", "time_faaaa")):
            x = x[:, None].repeat(HEAD_SIZE, 1)
        x = x.swapaxes(-1, -2) if re.search(transposes, name) else x
        found[name.replace("time_faaaa", "time_first").replace("time_maa", "time_mix")] = x.astype(np.float16, "C")
    return found


def assert_is_the_rounded_model(path, tensors):
    rounded = from_tensors({name: x.astype(np.float16) for name, x in tensors.items()}, "cpu", "float32")
    assert error_of(rwkv.load(path, dtype="float32").forward(PROMPTS), rounded.forward(PROMPTS)) < 1e-6


@pytest.mark.parametrize(
    ("version", "make", "options"),
    [
        *((version, checkpoint, {}) for version in VERSIONS),
        *((version, tuned, {}) for version in ("5.1", "5.2", "6", "7")),
        ("5.1", checkpoint, {"spreads": False}),  # The converter in Rust.
        ("6", tuned, {"transposes": "time_state"}),  # Copies that transpose the adapters twice.
    ],
)
def test_web_rwkvs_files_load_under_any_name(tmp_path, version, make, options):
    for name in ("model.st", "model.safetensors"):
        assert_is_the_rounded_model(saved(converted(make(version), **options), tmp_path / name), make(version))


def test_the_suffix_tells_how_square_adapters_are_stored(tmp_path):
    rng = np.random.default_rng(0)
    adapters = [name for name in checkpoint("7") if re.search(r"\.[vwag][12]$", name)]
    tensors = checkpoint("7") | {name: rng.normal(0, 0.1, (64, 64)).astype(np.float16) for name in adapters}
    assert_is_the_rounded_model(saved(converted(tensors), tmp_path / "model.st"), tensors)
    assert_is_the_rounded_model(saved(converted(tensors, transposes="none"), tmp_path / "model.safetensors"), tensors)


@pytest.mark.parametrize("version", VERSIONS)
def test_other_float16_files_are_not_taken_for_web_rwkvs(tmp_path, version):
    halves = {name: x.astype(np.float16) for name, x in checkpoint(version).items()}
    assert_is_the_rounded_model(saved(halves, tmp_path / "model.st"), checkpoint(version))


def test_a_gated_model_may_have_the_trainers_own_time_first(path):
    tensors = {name.replace("faaaa", "first"): x for name, x in checkpoint("5.1").items()}
    exponentials = {name: np.exp(x) if "faaaa" in name else x for name, x in checkpoint("5.1").items()}
    want = from_tensors(exponentials, "cpu").forward(PROMPTS)
    assert error_of(rwkv.load(saved(tensors, path)).forward(PROMPTS), want) < 1e-5


def test_a_flipped_bit_in_a_pths_weights_fails_its_crc(tmp_path):
    data = bytearray((path := saved(checkpoint("7"), tmp_path / "model.pth")).read_bytes())
    data[data.index(checkpoint("7")["blocks.1.att.w1"].tobytes()) + 100] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"model\.pth is cut short or damaged \(Bad CRC-32"):
        rwkv.load(path)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pth_damaged_anywhere_is_a_value_error_or_unharmed(tmp_path, zipped, request):
    torch, path = pytest.importorskip("torch"), tmp_path / "model.pth"
    weight = torch.arange(6.0).reshape(2, 3)
    torch.save({"emb.weight": weight}, path, _use_new_zipfile_serialization=zipped)
    whole, refused = path.read_bytes(), 0
    for bit in range(0, 8 * len(whole), 1 if request.config.getoption("thorough") else 9):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            read = [tensor.tolist() for tensor in Checkpoint(str(path)).values()]
        except ValueError as error:
            refused += 1
            assert "model.pth" in str(error)
        else:
            assert read == [weight.tolist()] or not zipped, bit  # The oldest format has no CRC.
    assert refused > len(whole) / 4


@pytest.mark.parametrize("kind", ["compressed", "without CRCs"])
def test_a_pth_that_was_saved_another_way(tmp_path, kind, request):
    serialization = pytest.importorskip("torch").serialization
    request.addfinalizer(lambda: serialization.set_crc32_options(True))
    serialization.set_crc32_options(kind == "compressed")
    path = saved(checkpoint("7"), tmp_path / "model.pth")
    if kind == "compressed":
        source = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in source.namelist():
                archive.writestr(name, source.read(name))
    assert error_of(rwkv.load(path).forward(PROMPTS), model_of("7", "cpu").forward(PROMPTS)) == 0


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_model(path):
    shapes = Config(4, layers=12, vocabulary=4096, width=512, inner=512, hidden=2048).shapes()
    large = saved({name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}, path)
    growth = children.run(growth_while_loading, str(saved(checkpoint("4"), path.with_stem("small"))), str(large))
    assert 0.9 < growth / large.stat().st_size < 1.4
