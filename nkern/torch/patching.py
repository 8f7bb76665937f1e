"""Puts nkern's kernels into a model by changing the classes of its layers, and nothing else about them."""

import types
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from nkern.core.dtypes import FLOATS
from nkern.errors import kind_of
from nkern.torch import families, losses
from nkern.torch.modules import GroupNorm, LayerNorm, RMSNorm
from nkern.torch.support import Fused

_NORMS = {torch.nn.RMSNorm: RMSNorm, torch.nn.LayerNorm: LayerNorm, torch.nn.GroupNorm: GroupNorm}
_DEVICES = ("cpu", "cuda", "meta")  # A model may be patched before its weights are loaded.
_DTYPES = [getattr(torch, dtype.name) for dtype in FLOATS]


def patch(model: torch.nn.Module, *, fused_loss: bool = False) -> dict[str, int]:
    """Run `model`'s norms, gates, rotary embedding and loss on nkern's kernels. Returns how many it replaced, by kind.

    It knows torch's own norms, and the families of transformers that docs/pytorch.md lists. Parameters, their names
    and hooks stay as they are. A subclass, or a layer whose `forward` was replaced, is left alone. If nothing is
    replaced, a warning says why.

    With `fused_loss`, a call with `labels=` in training mode never holds all the logits, and its `logits` is None.

    >>> import torch, nkern.torch
    >>> nkern.torch.patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)))
    {'layer_norm': 1}
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch: model is {kind_of(model)}, expected a torch.nn.Module")
    replaced: Counter[str] = Counter()
    reasons = []
    for module in model.modules():
        fused = _NORMS.get(type(module)) or families.replacement(type(module))
        if reason := _obstacle(module, fused) if fused else _why_unknown(type(module)):
            reasons.append(f"{type(module).__name__} {reason}")
        elif fused:
            replaced.update(_replace(module, fused, fused_loss))
    why = "; ".join(dict.fromkeys(reasons))
    if not replaced:
        why = why or f"{type(model).__name__} has no norm or gated MLP that nkern knows"
        warnings.warn(f"patch replaced nothing: {why}", stacklevel=2)
    elif fused_loss and not any(isinstance(module, losses.CausalLM) for module in model.modules()):
        why = why or f"{type(model).__name__} has no causal language model that nkern knows"
        warnings.warn(f"patch fused no loss: {why}", stacklevel=2)
    return dict(replaced)


def _replace(module: Any, fused: Any, fused_loss: bool) -> Iterator[str]:
    """The kinds that it replaces. transformers lets a model be given its loss, so that takes no new class."""
    is_model = issubclass(fused, losses.CausalLM)
    if is_model and module.loss_function is not losses.causal_lm_loss:
        module.loss_function = losses.causal_lm_loss
        yield "loss"
    if fused_loss or not is_model:
        _convert(module, fused)
        yield fused._kind


def _why_unknown(own: type) -> str | None:
    """For a class that looks as if it should have been replaced."""
    if issubclass(own, Fused):
        return "is patched already"
    if base := next((base for base in own.__mro__[1:] if base in _NORMS or families.replacement(base)), None):
        return f"is a subclass of {base.__name__}, and may do more than that"
    return "is not a layer that nkern knows" if own.__name__.endswith(("Norm", "MLP")) else None


def _obstacle(module: torch.nn.Module, fused: Any) -> str | None:
    """Why it may no longer do what its class was written to do, or not on tensors that we can serve."""
    own = type(module)
    forward = vars(module).get(_forward_name(module), types.MethodType(own.forward, module))
    if forward != types.MethodType(own.forward, module) or getattr(own.forward, "__module__", None) != own.__module__:
        return "has had its forward replaced"
    if device := next((x.device.type for x in module.parameters() if x.device.type not in _DEVICES), None):
        return f"has parameters on {device}"
    # Projections go on doing their own work, however they are stored.
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not torch.nn.Parameter or parameter.dtype not in _DTYPES:
            return f"has {kind_of(parameter)} of {parameter.dtype} for a parameter"
    return fused._obstacle(module)


def _forward_name(module: torch.nn.Module) -> str:
    """accelerate's hooks take the place of `forward`, and call the one that they found by another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") and "_old_forward" in vars(module) else "forward"


def _convert(module: torch.nn.Module, fused: type[torch.nn.Module]) -> None:
    module.__class__ = fused
    if (name := _forward_name(module)) in vars(module):
        setattr(module, name, types.MethodType(fused.forward, module))
