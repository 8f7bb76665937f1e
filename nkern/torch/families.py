"""The families of transformers that we know, and a subclass of each of their layers that runs on nkern's kernels.

A subclass is made when first asked for, as `Fused` and the layer's name. That is how a pickled model finds it again.
"""

import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from nkern.torch.blocks import Block, GemmaBlock, GlmBlock, GraniteBlock, PhiBlock
from nkern.torch.losses import CappedLM, CausalLM, ScaledLM
from nkern.torch.mlps import MLP, JoinedMLP
from nkern.torch.norms import Norm, OffsetNorm, OlmoNorm
from nkern.torch.rotary import Attention, InterleavedAttention
from nkern.torch.support import Fused


class Family(NamedTuple):
    """How its classes' names start, and how its layers differ from Llama's. None is a layer that stays as it is."""

    prefix: str
    norm: type[Fused] = Norm
    mlp: type[Fused] | None = MLP
    attention: type[Fused] = Attention
    block: type[Fused] | None = Block
    model: type[Fused] = CausalLM
    heads: tuple[str, ...] = ("ForCausalLM",)
    """How the names of its language models end."""
    mlp_name: str | None = None


_VISION, _BOTH = ("ForConditionalGeneration",), ("ForCausalLM", "ForConditionalGeneration")

FAMILIES = {
    "llama": Family("Llama"),
    "smollm3": Family("SmolLM3"),
    "mistral": Family("Mistral"),
    "ministral": Family("Ministral"),
    "ministral3": Family("Ministral3"),
    "mixtral": Family("Mixtral", mlp=None),
    "qwen2": Family("Qwen2"),
    "qwen2_moe": Family("Qwen2Moe"),
    "qwen2_vl": Family("Qwen2VL", heads=_VISION, mlp_name="Qwen2MLP"),
    "qwen2_5_vl": Family("Qwen2_5_VL", heads=_VISION, mlp_name="Qwen2MLP"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe"),
    "qwen3_vl": Family("Qwen3VLText", heads=_VISION),
    "qwen3_vl_moe": Family("Qwen3VLMoeText", heads=_VISION),
    "qwen3_next": Family("Qwen3Next", OffsetNorm, block=None),
    "qwen3_5": Family("Qwen3_5", OffsetNorm, block=None, heads=_BOTH),
    "qwen3_5_moe": Family("Qwen3_5Moe", OffsetNorm, block=None, heads=_BOTH),
    "gemma": Family("Gemma", OffsetNorm),
    "gemma2": Family("Gemma2", OffsetNorm, block=GemmaBlock, model=CappedLM),
    "gemma3": Family("Gemma3", OffsetNorm, block=GemmaBlock, model=CappedLM, heads=_BOTH),
    "phi3": Family("Phi3", mlp=JoinedMLP, block=PhiBlock),
    "olmo2": Family("Olmo2", OlmoNorm, block=None),
    "olmo3": Family("Olmo3", OlmoNorm, block=None),
    "granite": Family("Granite", block=GraniteBlock, model=ScaledLM),
    "glm": Family("Glm", mlp=JoinedMLP, attention=InterleavedAttention),
    "glm4": Family("Glm4", mlp=JoinedMLP, attention=InterleavedAttention, block=GlmBlock),
}
"""By transformers' name for a model."""


class Layer(NamedTuple):
    """Where a class of transformers is, and what we put in front of it."""

    module: str
    name: str
    ours: type[Fused]


def _layers(model: str, family: Family) -> Iterator[tuple[str, Layer]]:
    prefix, module = family.prefix, f"transformers.models.{model}.modeling_{model}"
    parts = {"RMSNorm": family.norm, "MLP": family.mlp, "Attention": family.attention, "DecoderLayer": family.block}
    named = {prefix + ending: ours for ending, ours in parts.items() if ours}
    named |= {prefix.removesuffix("Text") + ending: family.model for ending in family.heads}
    for name, ours in named.items():
        yield name, Layer(module, family.mlp_name if family.mlp_name and ours is family.mlp else name, ours)


LAYERS = {name: layer for entry in FAMILIES.items() for name, layer in _layers(*entry)}
_NAMES = {layer[:2]: name for name, layer in LAYERS.items()}


def replacement(own: type) -> type | None:
    name = _NAMES.get((own.__module__, own.__qualname__))
    return fused(name) if name and _original(name) is own else None


def _original(name: str) -> Any:
    return getattr(importlib.import_module(LAYERS[name].module), LAYERS[name].name)


@functools.cache
def fused(name: str) -> type:
    ours, original = LAYERS[name].ours, _original(name)
    members: dict[str, Any] = {"__module__": __name__, "__qualname__": f"Fused{name}"}
    if issubclass(ours, CausalLM):
        # transformers judges a model by its class's module and name, so these stay, and a pickle is told the way.
        members = {"__module__": original.__module__, "__reduce_ex__": functools.partialmethod(_reduced, name)}
    shown = original.__name__ if ours._keeps_name else f"Fused{name}"
    return type(shown, (ours, original), members | ours._members(original))


def _reduced(model: Any, name: str, protocol: int) -> tuple[Any, ...]:
    return blank, (name,), model.__getstate__()


def blank(name: str) -> Any:
    """What a pickled language model is read into."""
    return object.__new__(fused(name))


def __getattr__(name: str) -> type:
    if not name.startswith("Fused") or name.removeprefix("Fused") not in LAYERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return fused(name.removeprefix("Fused"))
