"""Puts nkern's kernels into a model by changing the classes of its layers, and nothing else about them."""

from collections import Counter

import torch

from nkern.dtypes import FLOATS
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
    names and hooks stay as they are. A subclass, or a layer whose `forward` was replaced, is left alone.

    >>> import torch, nkern.torch
    >>> nkern.torch.patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)))
    {'layer_norm': 1}
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch: model is {kind_of(model)}, expected a torch.nn.Module")
    replaced: Counter[str] = Counter()
    for module in model.modules():
        if (found := _replacement(module)) and _is_plain(module):
            kind, module.__class__ = found
            replaced[kind] += 1
    return dict(replaced)


def _replacement(module: torch.nn.Module) -> tuple[str, type] | None:
    own = type(module)
    home, layer = families.LAYERS.get(own.__name__, ("", None))
    if own.__module__ != home:
        return _NORMS.get(own)
    if hasattr(module, "act_fn") and not families.gate_of(module.act_fn):
        return None
    return layer._kind, families.fused(own.__name__)


def _is_plain(module: torch.nn.Module) -> bool:
    """Whether it still does what its class was written to do, and on tensors that we can serve."""
    own = type(module)
    if "forward" in vars(module) or getattr(own.forward, "__module__", None) != own.__module__:
        return False
    if hasattr(module, "act_fn"):  # Its projections go on doing their own work, however they are stored.
        return all(x.device.type in _DEVICES for x in module.parameters())
    return all(
        type(x) is torch.nn.Parameter and x.device.type in _DEVICES and x.dtype in _DTYPES for x in module.parameters()
    )
