"""Each family against transformers, in float64."""

import numpy as np
import pytest

import nkern as nk
from nkern.models.transformer.network import Network
from tests.support.models import error_of, prompts
from tests.support.targets import HARDWARE
from tests.support.transformers_models import FAMILIES, from_tensors, model_of, peer_logits, settings_of, tensors_of

pytestmark = pytest.mark.on(*HARDWARE)

LONG, SHORT, OTHER = prompts(150, 40, 30)


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_decoding_and_forks_past_a_window(device, family):
    model, want, short = model_of(family, device), peer_logits(family, LONG), peer_logits(family, SHORT)
    state = model.new_state(3)
    got = model.forward([LONG[:126], SHORT[:30]], state, [2, 0], all_logits=True)
    assert error_of(got, np.concatenate([want[:126], short[:30]])) < 1e-4
    state.copy(2, 1)
    forked = peer_logits(family, LONG[:126] + OTHER)[126:]
    for i in range(4):  # Into a third page.
        got = model.forward([[SHORT[30 + i]], [OTHER[i]], [LONG[126 + i]]], state)
        assert error_of(got, np.stack([short[30 + i], forked[i], want[126 + i]])) < 1e-4
    assert error_of(model.forward([LONG[130:], OTHER[4:]], state, [2, 1]), np.stack([want[-1], forked[-1]])) < 1e-4


@pytest.mark.parametrize("chunk", [40, 95])
def test_long_prompts_go_through_in_chunks(device, chunk, monkeypatch):
    monkeypatch.setattr(Network, "chunk_tokens", chunk)
    model, want = model_of("mistral", device), [peer_logits("mistral", tokens) for tokens in (SHORT, LONG)]
    with nk.profile() as profile:
        assert error_of(model.forward([SHORT, [], LONG], all_logits=True), np.concatenate(want)) < 1e-4
    assert sum(event.name == "append_kv" for event in profile.events) == 2 * -(-190 // chunk)
    assert error_of(model.forward([SHORT, LONG]), np.stack([each[-1] for each in want])) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize(
    "changes",
    [
        *({"hidden_act": name} for name in ("swish", "gelu", "gelu_new", "relu")),
        {"num_key_value_heads": 4, "head_dim": 40},
        {"num_key_value_heads": 1, "hidden_size": 36, "intermediate_size": 51, "vocab_size": 259},
    ],
    ids=str,
)
def test_other_activations_and_sizes(device, changes):
    model = from_tensors(settings_of("llama", **changes), tensors_of("llama", **changes), device)
    state, want = model.new_state(), peer_logits("llama", SHORT, **changes)
    assert error_of(model.forward([SHORT[:-1]], state, all_logits=True), want[:-1]) < 1e-4
    assert error_of(model.forward([SHORT[-1:]], state), want[-1:]) < 1e-4


@pytest.mark.parametrize("target", ["cuda", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("cpu", "webgpu"))])
@pytest.mark.parametrize("family", ["llama3", "gemma3"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.06)])
def test_narrow_dtypes(device, family, dtype, tolerance):
    model, want = model_of(family, device, dtype), peer_logits(family, LONG)
    state = model.new_state()
    got = [model.forward([part], state, all_logits=True) for part in (LONG[:100], LONG[100:149], LONG[149:])]
    assert 0 < error_of(np.concatenate(list(map(nk.to_numpy, got))), want) < tolerance


@pytest.mark.parametrize(
    ("target", "format"),
    [
        pytest.param(target, format, marks=[pytest.mark.thorough] * (target != "cuda" and (target, format) != first))
        for first in [("cpu", "q8_0")]
        for target in HARDWARE
        for format in ("q8_0", "q4_0", "int8", "nf4")
    ],
)
def test_a_quantised_model_is_that_of_its_dequantised_weights(device, format):
    tensors = tensors_of("qwen2")

    def round_together(names, format):
        whole = nk.asarray(np.concatenate([tensors[name] for name in names]), device=device)
        rounded = nk.to_numpy(nk.dequantize(nk.quantize(whole, format), dtype="float32"))
        tensors.update(zip(names, np.split(rounded, np.cumsum([len(tensors[name]) for name in names])[:-1])))

    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        round_together([name], "q8_0")
    for layer in range(2):
        for block, stems in [("self_attn", "q k v"), ("self_attn", "o"), ("mlp", "gate up"), ("mlp", "down")]:
            round_together([f"model.layers.{layer}.{block}.{stem}_proj.weight" for stem in stems.split()], format)
    want = from_tensors(settings_of("qwen2"), tensors, device).forward([SHORT], all_logits=True)
    assert error_of(model_of("qwen2", device, None, format).forward([SHORT], all_logits=True), want) < 1e-4
    assert error_of(model_of("qwen2", device).forward([SHORT], all_logits=True), want) > 1e-3
