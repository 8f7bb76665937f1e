"""Puts nkern's kernels into a model by changing the classes of its layers, and nothing else about them."""

import types
import warnings
from collections import Counter

import torch

from nkern.core.dtypes import FLOATS
from nkern.errors import kind_of
from nkern.torch import families
from nkern.torch.modules import GroupNorm, LayerNorm, RMSNorm

_NORMS = {
    torch.nn.RMSNorm: ("rms_norm", RMSNorm),
    torch.nn.LayerNorm: ("layer_norm", LayerNorm),
    torch.nn.GroupNorm: ("group_norm", GroupNorm),
}
_DEVICES = ("cpu", "cuda", "meta")  # A model may be patched before its weights are loaded.
_DTYPES = [getattr(torch, dtype.name) for dtype in FLOATS]


def patch(model: torch.nn.Module) -> dict[str, int]:
    """Run `model`'s norms and gated MLP activations on nkern's kernels. Returns how many it replaced, by kind.

    It knows torch's own norms, and the Llama, Mistral, Qwen and Gemma families of transformers. Parameters, their
    names and hooks stay as they are. A subclass, or a layer whose `forward` was replaced, is left alone. If nothing
    is replaced, a warning says why.

    >>> import torch, nkern.torch
    >>> nkern.torch.patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)))
    {'layer_norm': 1}
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch: model is {kind_of(model)}, expected a torch.nn.Module")
    replaced: Counter[str] = Counter()
    reasons = []
    for module in model.modules():
        found = _replacement(type(module))
        if reason := _obstacle(module) if found else _why_unknown(type(module)):
            reasons.append(f"{type(module).__name__} {reason}")
        elif found:
            _convert(module, found[1])
            replaced[found[0]] += 1
    if not replaced:
        why = "; ".join(dict.fromkeys(reasons)) or f"{type(model).__name__} has no norm or gated MLP that nkern knows"
        warnings.warn(f"patch replaced nothing: {why}", stacklevel=2)
    return dict(replaced)


def _replacement(own: type) -> tuple[str, type] | None:
    home, layer = families.LAYERS.get(own.__name__, ("", None))
    return (layer._kind, families.fused(own.__name__)) if own.__module__ == home else _NORMS.get(own)


def _why_unknown(own: type) -> str | None:
    """For a class that looks as if it should have been replaced."""
    if own.__module__.startswith("nkern."):
        return "is patched already"
    if base := next((base for base in own.__mro__ if _replacement(base)), None):
        return f"is a subclass of {base.__name__}, and may do more than that"
    return "is not a layer that nkern knows" if own.__name__.endswith(("Norm", "MLP")) else None


def _obstacle(module: torch.nn.Module) -> str | None:
    """Why it may no longer do what its class was written to do, or not on tensors that we can serve."""
    own = type(module)
    forward = vars(module).get(_forward_name(module), types.MethodType(own.forward, module))
    if forward != types.MethodType(own.forward, module) or getattr(own.forward, "__module__", None) != own.__module__:
        return "has had its forward replaced"
    is_mlp = hasattr(module, "act_fn")
    if is_mlp and not families.gate_of(module.act_fn):
        return f"has {kind_of(module.act_fn)} for its activation, which has a hook or is not SiLU, GELU or ReLU"
    for x in module.parameters():
        if x.device.type not in _DEVICES:
            return f"has parameters on {x.device.type}"
        # An MLP's projections go on doing their own work, however they are stored.
        if not is_mlp and (type(x) is not torch.nn.Parameter or x.dtype not in _DTYPES):
            return f"has {kind_of(x)} of {x.dtype} for a parameter"
    return None


def _forward_name(module: torch.nn.Module) -> str:
    """accelerate's hooks take the place of `forward`, and call the one that they found by another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") and "_old_forward" in vars(module) else "forward"


def _convert(module: torch.nn.Module, fused: type[torch.nn.Module]) -> None:
    module.__class__ = fused
    if (name := _forward_name(module)) in vars(module):
        setattr(module, name, types.MethodType(fused.forward, module))
