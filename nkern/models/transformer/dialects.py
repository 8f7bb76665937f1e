"""How a folder of transformers and a GGUF file each name a model's settings and tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nkern.core.strides import Shape
from nkern.models.files.tensors import Source
from nkern.models.transformer.config import DIVISORS, FULL, HEAD, SLIDING, Config, config_of
from nkern.models.transformer.settings import Settings

Shapes = Mapping[str, Shape]


class Reading(NamedTuple):
    config: Config
    stored: Callable[[str], str]
    """From a tensor's name in `Config.shapes` to the source's."""
    ignored: str
    """A pattern for tensors that are no part of the model."""


def of_transformers(source: Source) -> Callable[[Shapes], Reading]:
    """The settings are checked at once, and so before the tensors are fetched."""
    settings = Settings(source.settings, f"the config.json of {source.name}")
    sees = settings.values.get("model_type") == "gemma3"
    if sees:
        tied = {key: value for key, value in settings.values.items() if key == "tie_word_embeddings"}
        quantized = {"quantization_config": settings.values.get("quantization_config")}
        text = {"model_type": "gemma3_text"} | tied | quantized | settings.table("text_config")
        settings = replace(settings, values=text)
    config = config_of(settings)
    ignored = r".*\.rotary_emb\.inv_freq" + r"|(model\.)?(vision_tower|multi_modal_projector)\..*" * sees

    def reading(shapes: Shapes) -> Reading:
        def stored(name: str) -> str:
            if not sees:
                return name
            is_old = any(name.startswith("language_model.") for name in shapes)
            return f"language_model.{name}" if is_old else re.sub(r"^model\.", "model.language_model.", name)

        return Reading(replace(config, tied=config.tied and stored(HEAD) not in shapes), stored, ignored)

    return reading


_ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
_REQUIRED = {
    "context_length": "max_position_embeddings", "embedding_length": "hidden_size", "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}  # fmt: skip
_OPTIONAL = {
    "vocab_size": "vocab_size", "attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window", "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta", "rope.freq_base_swa": "rope_local_base_freq", "attention.causal": "is_causal",
    "final_logit_softcapping": "final_logit_softcapping",
}  # fmt: skip
_SCALING = {
    "rope.scaling.type": "rope_type", "rope.scaling.factor": "factor", "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast", "rope.scaling.yarn_beta_slow": "beta_slow",
}  # fmt: skip
_HEAD_SIZES = "attention.value_length", "rope.dimension_count"
_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "rope_freqs": "rope_freqs",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}  # fmt: skip
_NORMS = "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"
_GEMMA_27B_LAYERS = 62  # The one size whose scores are scaled by another number than its heads' size.


def of_gguf(source: Source) -> Callable[[Shapes], Reading]:
    """What a file does not say, such as whether it has biases, its tensors show."""
    whole = Settings(source.settings, source.name)
    architecture = whole.choice("general.architecture", _ARCHITECTURES)
    prefix, names = f"{architecture}.", _REQUIRED | _OPTIONAL | _SCALING
    own = {key.removeprefix(prefix): value for key, value in whole.values.items() if key.startswith(prefix)}
    own = {key: value for key, value in own.items() if not (key.startswith("expert_") and value == 0)}
    given = Settings(own, source.name, {key: prefix + key for key in [*own, *names]})
    given.refuse_all_but([*names, *_HEAD_SIZES, "rope.scaling.finetuned"])
    for key in _REQUIRED:
        given.number(key)

    def reading(shapes: Shapes) -> Reading:
        values: dict[str, Any] = {"num_key_value_heads": None, "head_dim": None, "sliding_window": None}
        values |= {"model_type": _ARCHITECTURES[architecture], "rope_theta": 10000.0}
        values |= {"vocab_size": (shapes.get("token_embd.weight") or (1,))[0], "rope_scaling": _scaling(own)}
        values |= {name: own[key] for key, name in (_REQUIRED | _OPTIONAL).items() if key in own}
        if architecture.startswith("qwen") and values["sliding_window"]:
            raise given.refusal("attention.sliding_window", "none, as the file cannot say which layers have it")
        if isinstance(pattern := values.get("sliding_window_pattern"), list):
            values["layer_types"] = [SLIDING if is_windowed else FULL for is_windowed in pattern]
        config = config_of(Settings(values, source.name, {name: prefix + key for key, name in names.items()}))
        for key in filter(given.has, _HEAD_SIZES):
            if own[key] != config.head_size:
                raise given.refusal(key, f"{config.head_size}, the size of a key")
        stems = _NAMES | {norm: name for norm, name in zip(config.norms, _NORMS) if norm}

        def stored(name: str) -> str:
            layer, stem, end = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.(\w+)", name).groups()  # type: ignore[union-attr]
            return f"blk.{layer}." * bool(layer) + f"{stems[stem]}.{end}"

        projections = {stem.partition(".")[2].removesuffix("_proj"): stem for stem in _NAMES if stem.endswith("_proj")}
        biased = [name for name, stem in projections.items() if f"blk.0.{stems[stem]}.bias" in shapes]
        is_27b = architecture == "gemma3" and len(config.kinds) == _GEMMA_27B_LAYERS
        config = replace(
            config,
            family=replace(config.family, norm_offset=0),  # The converter has added it.
            scale=(config.width / config.heads) ** -0.5 if is_27b else None,
            biased=(*config.biased, *biased),
            tied=stored(HEAD) not in shapes,
            interleaved=architecture == "llama",  # The converter permutes the rows of queries and keys to suit that.
            has_divisors=DIVISORS in shapes,
        )
        return Reading(config, stored, "")

    return reading


def _scaling(own: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp takes a factor with no type for a linear one."""
    found = {name: own[key] for key, name in _SCALING.items() if key in own}
    return {} if found.get("rope_type") == "none" or not found else {"rope_type": "linear"} | found
