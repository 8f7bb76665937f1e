"""The seeded transformers as llama.cpp's converter writes them."""

import gguf
import numpy as np

from tests.support import gguf_files
from tests.support.transformers_models import HEAD_SIZE, LAYERS, peer, settings_of, tensors_of

CHANGES = {"gemma3": {"query_pre_attn_scalar": HEAD_SIZE}, "qwen2": {"use_sliding_window": False}}
"""To what a GGUF file can say."""

_KEYS = {
    "context_length": "max_position_embeddings", "embedding_length": "hidden_size", "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.value_length": "head_dim", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}  # fmt: skip
_OWN_KEYS = {
    "llama": {"rope.freq_base": 500.0},
    "qwen3": {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32},
    "gemma3": {
        "attention.sliding_window": 24, "attention.sliding_window_pattern": 2, "rope.freq_base": 1e6,
        "rope.freq_base_swa": 50.0, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0,
        "final_logit_softcapping": 5.0,
    },
}  # fmt: skip


def contents(family="llama", **changes):
    """The tensors and the metadata."""
    changes = CHANGES.get(family, {}) | changes
    architecture, config = "llama" if "llama" in family else family, peer(family, **changes).config
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], LAYERS), {}
    for name, x in tensors_of(family, **changes).items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            x = x.reshape(-1, 2, config.head_dim // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = x + (family == "gemma3" and "norm" in name)
    if family == "llama3":
        plain = 10000.0 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        tensors["rope_freqs.weight"] = (plain / peer(family).model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    given = settings_of(family, **changes)
    own = {key: given.get(name, getattr(config, name)) for key, name in _KEYS.items()} | _OWN_KEYS.get(family, {})
    return tensors, {"general.architecture": architecture} | {f"{architecture}.{key}": own[key] for key in own}


def gguf_of(path, tensors=None, metadata=None, **options):
    usual = contents()
    return gguf_files.write(path, tensors or usual[0], metadata or usual[1], **options)


def quantized(matrix, format):
    """As `gguf_of` takes it, and its values."""
    blocks = gguf.quantize(matrix, gguf_files.ggml_type(format))
    return (blocks, format), gguf.dequantize(blocks, gguf_files.ggml_type(format))
