"""A language model's head as one linear map, through the wrappers that peft puts round it."""

from typing import Any

import torch
from torch import Tensor

from nkern.torch.support import is_plain_linear, is_unwatched, takes

Affine = tuple[Tensor, Tensor, Tensor | None]
"""An input, a weight and a bias."""


def as_linear(head: Any, x: Tensor) -> Affine | None:
    """What `linear` would make `head(x)` of, or None if `head` has to be called."""
    if is_plain_linear(head):
        return (x, head.weight, head.bias) if takes(x, head.weight, head.bias) else None
    kind = type(head).__module__, type(head).__name__
    if kind == ("peft.utils.other", "ModulesToSaveWrapper") and is_unwatched(head):
        adapters = [] if head.disable_adapters else head.active_adapters
        is_saved = adapters and all(adapter in head.modules_to_save for adapter in adapters)
        return as_linear(head.modules_to_save[adapters[0]] if is_saved else head.original_module, x)
    if kind == ("peft.tuners.lora.layer", "Linear") and is_unwatched(head):
        return _with_lora(head, x)
    return None


def _with_lora(head: Any, x: Tensor) -> Affine | None:
    """`x W' + (x A') B'` is one product, of `[x, x A']` and `[W, B]`."""
    if head.disable_adapters or head.merged or head.lora_variant or not (base := as_linear(head.base_layer, x)):
        return None
    adapters = [adapter for adapter in head.active_adapters if adapter in head.lora_A]
    ups = [head.lora_B[adapter] for adapter in adapters]
    if not all(is_plain_linear(up) and up.bias is None and takes(x, up.weight) for up in ups):
        return None
    inputs, weights = [base[0]], [base[1]]
    for adapter, up in zip(adapters, ups):
        low = head.lora_A[adapter](head.lora_dropout[adapter](x.to(up.weight.dtype)))
        inputs.append((low * head.scaling[adapter]).to(x.dtype))
        weights.append(up.weight.to(weights[0].dtype))
    return torch.cat(inputs, -1), torch.cat(weights, -1), base[2]
