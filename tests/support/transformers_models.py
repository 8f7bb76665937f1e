"""Seeded models of each family in which every tensor matters. They share one geometry, and so their kernels."""

import functools
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from nkern.models import loading
from nkern.models.files.tensors import Given, Source
from tests.support.models import VOCABULARY

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, CONTEXT, WINDOW = 2, 64, 4, 2, 16, 128, 700, 24

_SIZES = {
    "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE, "intermediate_size": HIDDEN,
    "max_position_embeddings": CONTEXT,
}  # fmt: skip
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 500.0},
    "llama3": {
        "model_type": "llama", "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _STRETCHED,
    },
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "rope_scaling": {"type": "yarn"} | _STRETCHED},
    "gemma3": {
        "model_type": "gemma3_text", "sliding_window": WINDOW, "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0, "query_pre_attn_scalar": 24, "final_logit_softcapping": 5.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}  # fmt: skip
"""As transformers 4 wrote them."""


def settings_of(family, **changes):
    return json.loads(json.dumps(_SIZES | FAMILIES[family] | changes))


def peer(family, **changes):
    """transformers' own model, in float64."""
    return _peer(json.dumps(settings_of(family, **changes)))


@functools.cache
def _peer(text):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings, rng = json.loads(text), np.random.default_rng(0)
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").double().eval()
    for name, weight in model.named_parameters():
        mean = "norm" in name and "gemma" not in config.model_type
        values = rng.normal(mean, weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.3, weight.shape)
        weight.data = torch.tensor(values.astype(np.float32)).double()
    return model


def tensors_of(family, **changes):
    return {name: x.detach().float().numpy() for name, x in peer(family, **changes).named_parameters()}


def peer_logits(family, tokens, **changes):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return peer(family, **changes)(torch.tensor([tokens])).logits[0].numpy()


def from_tensors(settings, tensors, device="cpu", dtype=None, quantize=None):
    return loading.built(Source("the model", "transformers", settings, lambda: Given(tensors)), device, dtype, quantize)


@functools.cache
def model_of(family, device="cpu", dtype=None, quantize=None):
    return from_tensors(settings_of(family), tensors_of(family), device, dtype, quantize)


def folder_of(path, family="llama", **files):
    """`files` are more of JSON, by their stems."""
    path.mkdir(exist_ok=True)
    save_file(tensors_of(family), path / "model.safetensors")
    for stem, contents in ({"config": settings_of(family)} | files).items():
        (path / f"{stem}.json").write_text(json.dumps(contents), "utf-8")
    return path


def byte_tokenizer(*special):
    """Its last tokens are the special ones, in place of bytes that UTF-8 never has."""
    tokenizers = pytest.importorskip("tokenizers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), key=lambda piece: ("õ" <= piece <= "ÿ", piece))
    pieces = [*alphabet[: VOCABULARY - len(special)], *special]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer
