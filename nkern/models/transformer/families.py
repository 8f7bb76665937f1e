"""How each family differs from Llama. Settings have the names and defaults of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nkern.models.transformer.settings import Settings


@dataclass(frozen=True)
class Family:
    name: str
    defaults: Mapping[str, Any]
    """Of the settings that it has and `SHARED` lacks, or that have another default there."""
    is_windowed: Callable[[Settings, int], bool] = lambda settings, layer: False
    biased: tuple[str, ...] = ()
    """The projections that always have a bias."""
    norms_heads: bool = False
    """Whether queries and keys go through a norm."""
    norms_branches: bool = False
    """Whether what attention and the MLP add to the stream does."""
    norm_offset: float = 0
    scales_embedding: bool = False
    """By the root of its width."""
    outgrows_float16: bool = False
    activation_key: str = "hidden_act"


SHARED = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": None, "head_dim": None, "hidden_act": "silu",
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 10000.0,
    "rope_scaling": None, "rope_parameters": None,
}  # fmt: skip

_MISTRAL = {
    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096,
}  # fmt: skip
_QWEN = {
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
    "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28, "layer_types": None,
}  # fmt: skip
_GEMMA = {
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072, "tie_word_embeddings": True, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    "attention_bias": False, "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
    "layer_types": None, "final_logit_softcapping": None,
}  # fmt: skip


def _in_qwen(settings: Settings, layer: int) -> bool:
    return settings.flag("use_sliding_window") and layer >= settings.count("max_window_layers", least=0)


def _in_gemma(settings: Settings, layer: int) -> bool:
    return (layer + 1) % settings.count("sliding_window_pattern") > 0


FAMILIES = {
    "llama": Family("Llama", {"attention_bias": False, "mlp_bias": False}),
    "mistral": Family("Mistral", _MISTRAL, lambda settings, layer: True),
    "qwen2": Family("Qwen2", _QWEN, _in_qwen, biased=("q", "k", "v")),
    "qwen3": Family("Qwen3", _QWEN | {"head_dim": 128, "attention_bias": False}, _in_qwen, norms_heads=True),
    "gemma3_text": Family(
        "Gemma3", _GEMMA, _in_gemma, norms_heads=True, norms_branches=True, norm_offset=1, scales_embedding=True,
        outgrows_float16=True, activation_key="hidden_activation",
    ),
}  # fmt: skip
"""By `model_type`."""
