"""Loading folders, GGUF files and saved models, and refusing what would run as another model."""

import json
import pickle
import sys
import types

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from nkern import models, rwkv
from tests.support import children, gguf_models, rwkv_checkpoints
from tests.support.gguf_models import CHANGES, contents, gguf_of
from tests.support.models import error_of, growth_while_loading, prompts
from tests.support.targets import HARDWARE
from tests.support.transformers_models import (
    FAMILIES,
    folder_of,
    from_tensors,
    model_of,
    peer,
    peer_logits,
    settings_of,
    tensors_of,
)

(TEXT,) = prompts(40)
KEY = "model.layers.1.self_attn.k_proj.weight"


def assert_is(model, family, **changes):
    assert error_of(model.forward([TEXT], all_logits=True), peer_logits(family, TEXT, **changes)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_folder_that_transformers_saved(tmp_path, family):
    state = {name: x.float() for name, x in peer(family).named_parameters()}
    peer(family).save_pretrained(tmp_path, state_dict=state, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_is(models.load(tmp_path), family)
    next(tmp_path.glob("*00002*")).unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks model-00002-of-\d+\.safetensors, which its index names"):
        models.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_old_folder_with_harmless_leftovers(tmp_path, encoding):
    torch = pytest.importorskip("torch")
    harmless = {"_name_or_path": "x", "use_cache": True, "rope_interleaved": False, "quantization_config": None}
    (tmp_path / "config.json").write_text(json.dumps(settings_of("llama", **harmless, hidden_size=64.0)), encoding)
    tensors = tensors_of("llama") | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    torch.save({name: torch.tensor(x) for name, x in tensors.items()}, tmp_path / "pytorch_model.bin")
    assert_is(models.load(str(tmp_path)), "llama")


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemmas_text_model_among_its_eyes(prefix):
    tensors = {name.replace("model.", prefix): x for name, x in tensors_of("gemma3").items()}
    settings = {"model_type": "gemma3", "text_config": settings_of("gemma3"), "vision_config": {"patch_size": 14}}
    assert_is(from_tensors(settings, tensors | {"vision_tower.patches.weight": np.ones(3)}), "gemma3")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "model_type = 'mixtral', expected one that nkern implements: llama, mistral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures = .*Classification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type = 'longrope'"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling = 'linear', expected an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config = .*awq"),
        ({"auto_map": {"AutoModel": "modeling.Model"}}, "auto_map"),
        ({"sliding_window": 8}, "sliding_window = 8"),
        ({"use_rope": False}, "use_rope = False"),
        ({"hidden_activation": "relu"}, "hidden_activation = 'relu'"),
        ({"model_type": "gemma3_text", "hidden_act": "silu"}, "hidden_act = 'silu'"),
        ({"rope_parameters": {"rope_theta": 9.0}, "rope_scaling": {"type": "yarn"}}, "none beside rope_parameters"),
        ({"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3, expected a number that divides"),
        ({"head_dim": 512}, "head_dim = 512"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers = '2', expected an integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": None}, "rms_norm_eps = None, expected a number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings = 'false', expected true or false"),
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name_before_the_weights_are_looked_for(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(settings_of("llama", **changes)), "utf-8")
    with pytest.raises(ValueError, match=f"load: the config.json of .* has .*{message}"):
        models.load(tmp_path)


@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma3"])
def test_whichever_tensor_is_missing_is_named(family):
    tensors = tensors_of(family)
    for name in tensors:
        with pytest.raises(ValueError, match=f"lacks the tensor {name},"):
            from_tensors(settings_of(family), {key: x for key, x in tensors.items() if key != name})


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (KEY, np.ones((64, 32), np.float32), rf"has {KEY} of shape \(64, 32\), expected \(32, 64\)"),
        (KEY, np.ones((32, 64), np.int8), f"{KEY} in .* is I8, expected float32"),
        (KEY.replace("weight", "bias"), np.ones(32, np.float32), "has the tensor .*k_proj.bias, which Llama"),
        (KEY.replace("1", "2"), np.ones((32, 64), np.float32), r"has the tensor model\.layers\.2\."),
    ],
)
def test_a_misshapen_or_extra_tensor(tmp_path, name, tensor, message):
    save_file(tensors_of("llama") | {name: tensor}, folder_of(tmp_path) / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path)


def test_a_stored_head_is_used_even_if_the_settings_tie_it():
    assert_is(from_tensors(settings_of("mistral", tie_word_embeddings=True), tensors_of("mistral")), "mistral")


def test_folders_that_are_not_models(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        models.load(tmp_path)
    with pytest.raises(ValueError, match="is only a part of a model, expected its folder"):
        models.load(folder_of(tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no weights"):
        models.load(tmp_path)
    with pytest.raises(ValueError, match=r"names '\.\./other\.safetensors', expected a file in that folder"):
        (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
        models.load(tmp_path)
    for text, message in [
        ("{,}", "JSON: .* line 1"),
        ("[]", "an object"),
        ('{"a": 1, "a": 2}', "two values"),
    ]:
        (tmp_path / "config.json").write_text(text, "utf-8")
        with pytest.raises(ValueError, match=rf"the config\.json of .*{message}"):
            models.load(tmp_path)


def test_no_code_in_a_folder_runs(tmp_path):
    torch, mark = pytest.importorskip("torch"), tmp_path / "mark"

    class Touching:
        def __reduce__(self):
            return open, (str(mark), "w")

    (folder_of(tmp_path) / "modeling_llama.py").write_text(f"open({str(mark)!r}, 'w')", "utf-8")
    models.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": Touching()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        models.load(tmp_path)
    assert not mark.exists()


def test_a_name_on_hugging_face(tmp_path, monkeypatch):
    folder, asked = tmp_path / "snapshots" / ("a" * 40), []
    folder.parent.mkdir()
    gguf_of(folder_of(folder) / "parts.gguf", split_max_tensors=12)

    def download(repository, file, revision=None):
        asked.append((file, revision))
        if not (folder / file).exists():
            raise type("RemoteEntryNotFoundError", (Exception,), {})
        return folder / file

    client = types.SimpleNamespace(hf_hub_download=download, try_to_load_from_cache=lambda *_, revision: None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    by_name = models.load("owner/name")
    assert asked[0] == ("config.json", None) and asked[-1] == ("model.safetensors", "a" * 40)
    split = models.load("owner/name/parts-00001-of-00002.gguf")
    assert asked[-1][0] == "parts-00002-of-00002.gguf"
    for name in ("typo/model.gguf", "model", f"{tmp_path}/absent"):
        with pytest.raises(FileNotFoundError, match=f"{name} does not exist"):
            models.load(name)
    monkeypatch.undo()
    assert_is(by_name, "llama")
    assert_is(split, "llama")


@pytest.mark.parametrize(("status", "message"), [(404, "has no weights"), (503, r"cannot fetch tokenizer\.json")])
def test_a_mirrors_404_means_an_absent_file_and_its_failure_does_not(tmp_path, monkeypatch, status, message):
    def download(repository, file):
        if file == "config.json":
            return folder_of(tmp_path) / file
        cause = type("HTTPError", (Exception,), {"response": types.SimpleNamespace(status_code=status)})
        raise type("LocalEntryNotFoundError", (Exception,), {}) from cause

    tensors_of("llama")
    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download))
    with pytest.raises(OSError, match=message):
        models.load("owner/name")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("llama", "llama3", "qwen2", "qwen3", "gemma3")),
        *(pytest.param("llama", {"head_dim": size}, marks=pytest.mark.thorough) for size in (4, 8)),
        pytest.param("llama", {"head_dim": 4, "num_key_value_heads": 4}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_a_gguf_file_gives_the_logits_of_its_original(tmp_path, family, changes):
    """The first has tied embeddings, both Llamas have permuted rows, and the second has stored frequency factors."""
    model = models.load(gguf_of(tmp_path / "model.gguf", *contents(family, **changes)))
    assert_is(model, family, **CHANGES.get(family, {}), **changes)


def test_the_rows_of_a_llamas_keys_are_permuted_as_the_converter_does():
    changes = {"head_dim": 4}
    stored, original = contents(**changes)[0]["blk.1.attn_k.weight"], tensors_of("llama", **changes)[KEY]
    assert np.array_equal(stored, original[[0, 2, 1, 3, 4, 6, 5, 7]])


@pytest.mark.parametrize("target", [*HARDWARE[::2], pytest.param("webgpu", marks=pytest.mark.thorough)])
def test_a_gguf_file_of_mixed_formats(device, tmp_path):
    tensors, metadata = contents("qwen2")
    stored, values = dict(tensors), dict(tensors)
    for name in (
        name for name, x in tensors.items() if x.ndim == 2 and "attn_v" not in name and "blk.0.ffn" not in name
    ):
        stored[name], values[name] = gguf_models.quantized(tensors[name], "q8_0")
    want = models.load(gguf_of(tmp_path / "dense.gguf", values, metadata), device=device).forward([TEXT])
    model = models.load(path := gguf_of(tmp_path / "model.gguf", stored, metadata), device=device)
    assert model.dtype == np.float32 and error_of(model.forward([TEXT]), want) < 1e-4
    model.save(tmp_path / "saved.gguf")  # A file is known by its contents.
    assert error_of(models.load(tmp_path / "saved.gguf", device=device).forward([TEXT]), model.forward([TEXT])) == 0
    with pytest.raises(ValueError, match=r"expected None, as token_embd\.weight is quantised already"):
        models.load(path, quantize="q4_0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "phi3"}, "general.architecture = 'phi3'"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count = 8, expected 16"),
        ({"llama.attention.causal": False}, "llama.attention.causal = False"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"llama.attention.head_count_kv = \[2, 1\]"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 3}, r"lacks the tensor blk\.2\.attn_norm\.weight"),
        ({"llama.block_count": 1}, r"has the tensor blk\.1\."),
        ({"llama.feed_forward_length": 96}, r"has blk\.0\.ffn_gate\.weight of shape \(128, 64\), expected \(96, 64\)"),
    ],
    ids=str,
)
def test_a_gguf_files_settings_are_refused_in_its_own_words(tmp_path, changes, message):
    tensors, metadata = contents()
    metadata = {key: value for key, value in (metadata | changes).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        models.load(gguf_of(tmp_path / "model.gguf", tensors, metadata))


@pytest.mark.parametrize("target", [*HARDWARE[::2], pytest.param("webgpu", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    ("kind", "quantize"),
    [
        *[("gemma3", None), ("qwen2", "q8_0"), ("7", None)],
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in [("llama3", "nf4"), ("qwen3", "int8"), ("4", "q4_0"), ("5.1", None), ("6", "int8")]
        ),
    ],
)
def test_a_saved_or_pickled_model_gives_the_same_bits(device, tmp_path, kind, quantize):
    model = (model_of if kind in FAMILIES else rwkv_checkpoints.model_of)(kind, device, None, quantize)
    model.save(path := tmp_path / "model.safetensors")
    models.load(path, device=device).save(path)
    loaded = pickle.loads(pickle.dumps(models.load(path, device=device)))
    assert repr(loaded) == repr(model)
    assert error_of(loaded.forward([TEXT]), model.forward([TEXT])) == 0


def test_rwkv_load_keeps_a_saved_epsilon_and_refuses_other_models(tmp_path):
    model = rwkv_checkpoints.from_tensors(rwkv_checkpoints.checkpoint("7"), "cpu", group_norm_eps=0.5)
    model.save(path := tmp_path / "model.safetensors")
    assert error_of(rwkv.load(path).forward([TEXT]), model.forward([TEXT])) == 0
    assert error_of(rwkv.load(path, group_norm_eps=64e-5).forward([TEXT]), model.forward([TEXT])) > 0.01
    with pytest.raises(ValueError, match=r"is not RWKV, .* nkern\.models\.load"):
        rwkv.load(gguf_of(tmp_path / "model.gguf"))


def test_a_saved_model_that_is_damaged_or_newer(tmp_path):
    model_of("llama").save(path := tmp_path / "model.safetensors")
    assert safetensors.safe_open(path, "numpy").metadata()["nkern.model.version"] == "1"
    whole, key = path.read_bytes(), tensors_of("llama")[KEY].tobytes()
    for old, new, message in [
        (key[:8], bytes(8), f"the tensor {KEY} does not match its checksum"),
        (b'version":"1"', b'version":"2"', "has format version 2, expected 1"),
        (b"500.0", b"501.0", "its index does not match its checksum"),
        (whole, whole[:-1], "is cut short"),
    ]:
        path.write_bytes(whole.replace(old, new))
        with pytest.raises(ValueError, match=message):
            models.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_loading_takes_at_most_the_model_and_one_tensor(tmp_path, kind):
    changes = {"vocab_size": 65536, "intermediate_size": 16384}
    small, large = folder_of(tmp_path / "small"), folder_of(tmp_path / "large", config=settings_of("llama", **changes))
    tensors, metadata = contents(**changes)
    save_file(tensors_of("llama", **changes), large / "model.safetensors")
    if kind == "gguf":
        small, large = gguf_of(tmp_path / "small.gguf"), gguf_of(tmp_path / "large.gguf", tensors, metadata)
    sizes = [x.nbytes for x in tensors.values()]
    assert 0.9 * sum(sizes) < children.run(growth_while_loading, str(small), str(large)) < sum(sizes) + max(sizes)
