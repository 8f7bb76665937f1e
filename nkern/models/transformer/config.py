"""From the settings of transformers to a model's sizes, and the names and shapes of the tensors that it must have."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import nkern as nk
from nkern.core.strides import Shape
from nkern.ir.attention import LARGEST_HEAD
from nkern.models.transformer.families import FAMILIES, SHARED, Family
from nkern.models.transformer.settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"
_GELU_TANH = functools.partial(nk.gelu_mul, approximate="tanh")
GATES: dict[str, Callable[..., nk.Array]] = {
    "silu": nk.silu_mul, "swish": nk.silu_mul, "gelu": nk.gelu_mul, "gelu_pytorch_tanh": _GELU_TANH,
    "gelu_new": _GELU_TANH, "relu": nk.relu_mul,
}  # fmt: skip
"""By the name of their activation."""
HEAD, DIVISORS = "lm_head.weight", "rope_freqs.weight"

_MOST_LAYERS = 10_000
_ACTIVATION_KEYS = "hidden_act", "hidden_activation"
_INERT = re.compile(
    r"_.*|.*_version|.*_token_id|unsloth_.*|transformers\.js_config|(torch_)?dtype|model_type|architectures"
    r"|initializer_range|.*_dropout|pretraining_tp|gradient_checkpointing|is_llama_config|use_cache"
    r"|cache_implementation|attn_implementation|output_(attentions|hidden_states|past)|return_dict|id2label|label2id"
    r"|problem_type|chunk_size_feed_forward|tokenizer_class|max_(sequence_)?length|do_sample|temperature|top_[kp]"
)
"""Settings of training, of other libraries or of generation, which change no logit."""
_NEUTRAL = {
    "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1, "rope_interleaved": False,
    "use_bidirectional_attention": False, "is_causal": True, "is_encoder_decoder": False, "use_mrope": False,
}  # fmt: skip
"""The one value that is implemented, in a family that lacks the setting."""
_CONTEXT = "original_max_position_embeddings"
_ROPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _CONTEXT),
    "yarn": ("factor", _CONTEXT, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


@dataclass(frozen=True)
class Config:
    family: Family
    vocabulary: int
    width: int
    hidden: int
    """Channels of the MLP."""
    heads: int
    kv_heads: int
    head_size: int
    context: int
    kinds: tuple[str, ...]
    """Of each layer's attention: FULL or SLIDING."""
    window: int | None
    ropes: Mapping[str, Mapping[str, Any]]
    """The scaling of `rope_tables`, for each of those kinds."""
    eps: float
    activation: str
    scale: float | None
    softcap: float | None
    """Of the logits."""
    biased: tuple[str, ...]
    tied: bool
    interleaved: bool = False
    has_divisors: bool = False

    def shapes(self) -> dict[str, Shape]:
        """Every tensor, as transformers names it."""
        width, inner, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        attention = {"q": (inner, width), "k": (keys, width), "v": (keys, width), "o": (width, inner)}
        mlp = {"gate": (self.hidden, width), "up": (self.hidden, width), "down": (width, self.hidden)}
        layer: dict[str, Shape] = {f"{name}.weight": (width,) for name in self.norms if name}
        for block, projections in {"self_attn": attention, "mlp": mlp}.items():
            layer |= {f"{block}.{name}_proj.weight": shape for name, shape in projections.items()}
            layer |= {f"{block}.{name}_proj.bias": projections[name][:1] for name in self.biased if name in projections}
        if self.family.norms_heads:
            layer |= {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk"}
        found: dict[str, Shape] = {"model.embed_tokens.weight": (self.vocabulary, width), "model.norm.weight": (width,)}
        found |= {} if self.tied else {HEAD: (self.vocabulary, width)}
        found |= {DIVISORS: (self.head_size // 2,)} if self.has_divisors else {}
        return found | {f"model.layers.{i}.{name}": layer[name] for i in range(len(self.kinds)) for name in layer}

    @property
    def norms(self) -> tuple[str, str | None, str, str | None]:
        """Before and after attention, and before and after the MLP."""
        if not self.family.norms_branches:
            return "input_layernorm", None, "post_attention_layernorm", None
        return "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


def config_of(given: Settings) -> Config:
    """Having refused any setting that would go unheeded."""
    family = FAMILIES[given.choice("model_type", FAMILIES)]
    settings = _with_defaults(given, family)
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads") if settings.has("num_key_value_heads") else heads
    if heads % kv_heads:
        raise settings.refusal("num_key_value_heads", f"a number that divides the {heads} heads")
    head_size = settings.count("head_dim") if settings.has("head_dim") else width // heads
    if head_size % 2 or not 0 < head_size <= LARGEST_HEAD:
        key = "head_dim" if settings.has("head_dim") else "hidden_size"
        raise settings.refusal(key, f"heads of an even size up to {LARGEST_HEAD}")
    kinds = _kinds(settings, family)
    ropes, context = {kind: _rope(settings, kind) for kind in set(kinds)}, settings.count("max_position_embeddings")
    stretched = [int(rope["factor"] * rope[_CONTEXT]) for rope in ropes.values() if rope["rope_type"] == "yarn"]
    biased = family.biased + ("q", "k", "v", "o") * settings.flag("attention_bias")
    return Config(
        family=family,
        vocabulary=settings.count("vocab_size"),
        width=width,
        hidden=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=max([context, *stretched]),
        kinds=kinds,
        window=settings.count("sliding_window") if SLIDING in kinds else None,
        ropes=ropes,
        eps=settings.number("rms_norm_eps"),
        activation=settings.choice(family.activation_key, GATES),
        scale=settings.number("query_pre_attn_scalar") ** -0.5 if settings.has("query_pre_attn_scalar") else None,
        softcap=settings.number("final_logit_softcapping") if settings.has("final_logit_softcapping") else None,
        biased=biased + ("gate", "up", "down") * settings.flag("mlp_bias"),
        tied=settings.flag("tie_word_embeddings"),
    )


def _with_defaults(given: Settings, family: Family) -> Settings:
    if given.values.get("architectures") not in (None, [], [expected := f"{family.name}ForCausalLM"]):
        raise given.refusal("architectures", f"[{expected!r}]")
    defaults, values = SHARED | dict(family.defaults), dict(given.values)
    if "sliding_window_pattern" in defaults and "_sliding_window_pattern" in values:
        values.setdefault("sliding_window_pattern", values["_sliding_window_pattern"])
    heeded, other = sorted(_ACTIVATION_KEYS, key=lambda key: key != family.activation_key)
    defaults.pop(other, None)
    if values.get(other) == values.get(heeded, defaults[heeded]):  # Some files have both.
        values.pop(other, None)
    values = {key: value for key, value in values.items() if not _INERT.fullmatch(key)}
    values = {key: value for key, value in values.items() if key not in _NEUTRAL or value != _NEUTRAL[key]}
    settings = replace(given, values=defaults | values)
    settings.refuse_all_but(defaults)
    return settings


def _kinds(settings: Settings, family: Family) -> tuple[str, ...]:
    if (layers := settings.count("num_hidden_layers")) > _MOST_LAYERS:
        raise settings.refusal("num_hidden_layers", f"at most {_MOST_LAYERS}")
    if (listed := settings.values.get("layer_types")) is None:
        has_window = settings.has("sliding_window")
        return tuple(SLIDING if has_window and family.is_windowed(settings, i) else FULL for i in range(layers))
    if not isinstance(listed, list) or len(listed) != layers or any(kind not in (FULL, SLIDING) for kind in listed):
        raise settings.refusal("layer_types", f"{FULL!r} or {SLIDING!r} for each of {layers} layers")
    if SLIDING in listed and settings.values.get("use_sliding_window") is False:
        raise settings.refusal("use_sliding_window", f"true, as layer_types has {SLIDING!r}")
    return tuple(listed)


def _rope(settings: Settings, kind: str) -> dict[str, Any]:
    """transformers 5 keeps all of it in `rope_parameters`, and 4 has `rope_theta` beside `rope_scaling`."""
    given, scaling, theta = settings.table("rope_parameters"), settings.table("rope_scaling"), "rope_theta"
    if given and scaling and given != scaling:
        raise settings.refusal("rope_scaling", "none beside rope_parameters, which it would replace; merge the two")
    if "rope_local_base_freq" in settings.values:  # Each kind of layer has its own.
        by_kind = replace(settings, values=given)
        by_kind.refuse_all_but((FULL, SLIDING))
        given = by_kind.table(kind)
        scaling, theta = (scaling, theta) if kind == FULL else ({}, "rope_local_base_freq")
    given = {key: value for key, value in (given | scaling).items() if value is not None}
    given.setdefault("rope_type", given.pop("type", "default"))
    given.setdefault("rope_theta", settings.number(theta) if "rope_theta" not in given else None)
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    rope = replace(settings, values=given)
    own = _ROPES[rope.choice("rope_type", _ROPES)]
    rope.refuse_all_but(("rope_type", "rope_theta", *own))
    if _CONTEXT in own:
        given.setdefault(_CONTEXT, settings.count("max_position_embeddings"))
    try:
        nk.rope_tables(0, 2, scaling=given)
    except ValueError as error:
        raise ValueError(f"load: {settings.source} has rope settings that cannot be used ({error})") from None
    return given
