"""The layers of transformers that we know, and a subclass of each that runs on nkern's kernels.

A subclass is made when first asked for, as `Fused` and the layer's name. That is how a pickled model finds it again.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import nkern as nk
from nkern.arrays import torch_compat
from nkern.torch.support import takes


class _Norm:
    _kind = "rms_norm"
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not takes(hidden_states, self.weight):
            return super().forward(hidden_states)  # type: ignore[misc]
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        return nk.rms_norm(hidden_states, self.weight, self.variance_epsilon, out_dtype=dtype)


class _OffsetNorm:
    _kind = "rms_norm"
    weight: Tensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        if not takes(x, self.weight):
            return super().forward(x)  # type: ignore[misc]
        return nk.rms_norm(x, self.weight, self.eps, weight_offset=1.0)


class _GatedMLP:
    _kind = "gated_mlp"

    def forward(self: Any, x: Tensor) -> Tensor:
        a, b, gate = self.gate_proj(x), self.up_proj(x), gate_of(self.act_fn)
        return self.down_proj(gate(a, b) if gate and takes(a, b) and a.dtype == b.dtype else self.act_fn(a) * b)


_FAMILIES = {
    "llama": ("Llama", _Norm),
    "mistral": ("Mistral", _Norm),
    "ministral": ("Ministral", _Norm),
    "mixtral": ("Mixtral", _Norm),
    "qwen2": ("Qwen2", _Norm),
    "qwen2_moe": ("Qwen2Moe", _Norm),
    "qwen3": ("Qwen3", _Norm),
    "qwen3_moe": ("Qwen3Moe", _Norm),
    "qwen3_next": ("Qwen3Next", _OffsetNorm),
    "qwen3_5": ("Qwen3_5", _OffsetNorm),
    "gemma": ("Gemma", _OffsetNorm),
    "gemma2": ("Gemma2", _OffsetNorm),
    "gemma3": ("Gemma3", _OffsetNorm),
}
"""By transformers' name for a model: how its classes' names start, and its kind of norm."""

LAYERS: dict[str, tuple[str, Any]] = {
    f"{prefix}{ending}": (f"transformers.models.{model}.modeling_{model}", layer)
    for model, (prefix, norm) in _FAMILIES.items()
    for ending, layer in [("RMSNorm", norm), ("MLP", _GatedMLP)]
    if (model, ending) != ("mixtral", "MLP")  # It has only experts.
}
"""By the name of a class: its module, and our forward pass."""

_GATES: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("torch.nn.modules.activation", "SiLU"): nk.silu_mul,
    ("torch.nn.modules.activation", "ReLU"): nk.relu_mul,
    ("transformers.activations", "SiLUActivation"): nk.silu_mul,
    ("transformers.activations", "GELUActivation"): nk.gelu_mul,
    ("transformers.activations", "GELUTanh"): functools.partial(nk.gelu_mul, approximate="tanh"),
    ("transformers.activations", "NewGELUActivation"): functools.partial(nk.gelu_mul, approximate="tanh"),
    ("transformers.activations", "PytorchGELUTanh"): functools.partial(nk.gelu_mul, approximate="tanh"),
}


def gate_of(activation: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The op for `activation(a) * b`, unless the activation is unknown or has a hook, which needs it called."""
    gate = _GATES.get((type(activation).__module__, type(activation).__name__))
    return None if gate is None or torch_compat.has_hooks(activation) else gate


@functools.cache
def fused(name: str) -> type:
    module, layer = LAYERS[name]
    return type(f"Fused{name}", (layer, getattr(importlib.import_module(module), name)), {"__module__": __name__})


def __getattr__(name: str) -> type:
    if not name.startswith("Fused") or name.removeprefix("Fused") not in LAYERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return fused(name.removeprefix("Fused"))
