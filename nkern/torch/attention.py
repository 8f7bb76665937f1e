"""`model.set_attn_implementation("nkern")` for transformers.

The masks are those that transformers makes for sdpa, so a model that edits one gets what it expects. One that is only
causal, padded and windowed comes with a note that says so, and the kernels then skip what it hides without reading it.
"""

import warnings
from typing import Any, NamedTuple

import torch

import nkern as nk
from nkern.arrays.adapters import autocast
from nkern.ir.attention import LARGEST_HEAD
from nkern.torch.imports import when_imported

NAME = "nkern"
_NOTE = "_nkern_causal"


class _Causal(NamedTuple):
    """The queries are the last of the keys."""

    padding: torch.Tensor | None
    local_size: int | None
    """Of a sliding window, or of chunks."""


def attention_mask(**given: Any) -> torch.Tensor | None:
    from transformers.masking_utils import sdpa_mask

    mask = sdpa_mask(**given)
    if mask is None or torch.compiler.is_compiling() or not given.get("allow_is_causal_skip", True):
        return mask
    padding, start = given.get("attention_mask"), given.get("kv_offset", 0)
    stop = start + given["kv_length"]
    is_last = type(given.get("q_offset")) is int and given["q_offset"] + given["q_length"] == stop
    if is_last and (padding is None or padding.shape[-1] >= stop):
        padding = None if padding is None or padding[:, start:stop].all() else padding[:, None, None, start:stop]
        setattr(mask, _NOTE, _Causal(padding, given.get("local_size")))
    return mask


def attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
    attention_mask: torch.Tensor | None, dropout: float = 0.0, scaling: float | None = None, **given: Any,
) -> tuple[torch.Tensor, None]:  # fmt: skip
    """From (B, H, T, D) to (B, T, H, D), as transformers expects."""
    softcap, sinks = given.get("softcap"), given.get("s_aux", given.get("sinks"))
    if any(given.get(name) is not None for name in ("indices", "block_indices")):
        raise ValueError(f"{type(module).__name__} picks its keys by index, which nkern cannot; use eager or sdpa")
    if lack := _lacking(query, value, attention_mask, dropout, given.get("position_bias")):
        if softcap is not None or sinks is not None:
            raise ValueError(f"nkern's attention has no {lack}, and sdpa no softcap or sinks; use eager")
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        if not torch.compiler.is_compiling():
            warnings.warn(f"nkern's attention has no {lack}, so torch's runs in its place", stacklevel=2)
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **given)

    # Cast as sdpa's inputs are. A rotary embedding leaves queries and keys in float32.
    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    options: dict[str, Any] = {"mask": attention_mask}
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
        if is_causal and q.shape[1] > 1:  # Any more keys are the empty places of a static cache.
            k, v, options = k[:, : q.shape[1]], v[:, : q.shape[1]], {"causal": True}
    elif note := not torch.compiler.is_compiling() and getattr(attention_mask, _NOTE, None):
        is_all_told = note.local_size in (None, given.get("sliding_window"))
        options |= {"causal": True} | ({"mask": note.padding, "window": note.local_size} if is_all_told else {})
    y, lse = nk.attention(q, k, v, scale=scaling, softcap=softcap, **options, return_lse=True)
    if sinks is not None:  # A sink is one more score in each softmax, with a value of 0.
        y = (y * torch.sigmoid(lse - sinks.reshape(-1))[..., None]).to(y.dtype)
    return y, None


def _lacking(query: torch.Tensor, value: torch.Tensor, mask: Any, dropout: float, bias: Any) -> str:
    if dropout:
        return "dropout"
    if bias is not None or (mask is not None and mask.requires_grad):
        return "learned bias"
    if max(query.shape[-1], value.shape[-1]) > LARGEST_HEAD:
        return f"heads above {LARGEST_HEAD} channels"
    return "" if query.device.type in ("cpu", "cuda") else f"kernel for {query.device.type}"


def _register(modeling_utils: Any) -> None:
    if hasattr(modeling_utils, "AttentionInterface"):
        modeling_utils.AttentionInterface.register(NAME, attention)


def _register_mask(masking_utils: Any) -> None:
    masking_utils.AttentionMaskInterface.register(NAME, attention_mask)


# To import them here would take seconds from a program that has no use for them.
when_imported("transformers.modeling_utils", _register)
when_imported("transformers.masking_utils", _register_mask)
