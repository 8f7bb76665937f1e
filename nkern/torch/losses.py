"""The loss of transformers' causal language models, from their logits or from the states that those are made of."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import nkern as nk
from nkern.torch.heads import Affine, as_linear
from nkern.torch.support import Fused, takes


def causal_lm_loss(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
    """transformers' `ForCausalLMLoss`, with no float32 copy of the logits. A pickled model has this name."""
    if not takes(logits):
        return _their_loss()(logits, labels, vocab_size, **options)
    return _next_token_loss(nk.cross_entropy, (logits,), labels, {}, **options)


def _their_loss() -> Callable[..., Tensor]:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss


def _next_token_loss(
    op: Callable[..., Tensor],
    arrays: tuple[Tensor, ...],
    labels: Tensor,
    settings: dict[str, Any],
    /,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    device, tokens = arrays[0].device, arrays[0].shape[:-1]
    target = shift_labels.reshape(tokens) if shift_labels.numel() == tokens.numel() else shift_labels
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = op(*arrays, target.to(device), ignore_index=ignore_index, reduction=reduction, **settings)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


class CausalLM(Fused):
    _kind = "fused_loss"
    _keeps_name = True
    config: Any

    def _softcap(self) -> float | None:
        return None

    def _divisor(self) -> float:
        """Of the logits."""
        return 1.0

    @classmethod
    def _obstacle(cls, module: Any) -> str | None:
        if "loss_function" not in inspect.unwrap(type(module).forward).__code__.co_names:
            return "does not call its loss_function"
        return None if module.loss_function in (_their_loss(), causal_lm_loss) else "has a loss_function of its own"

    @classmethod
    def _members(cls, original: Any) -> dict[str, Any]:
        theirs = original.forward

        # `Trainer` and `generate` read its signature.
        @functools.wraps(theirs)
        def forward(self: Any, *arguments: Any, **options: Any) -> Any:
            if not self.training or options.get("labels") is None or self.loss_function is not causal_lm_loss:
                return theirs(self, *arguments, **options)
            wants_dict = options.pop("return_dict", None)
            output = theirs(_Headless(self), *arguments, return_dict=True, **options)
            output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
            return output if (self.config.return_dict if wants_dict is None else wants_dict) else output.to_tuple()

        return {"forward": forward}


class CappedLM(CausalLM):
    def _softcap(self) -> float | None:
        return getattr(self.config, "final_logit_softcapping", None)


class ScaledLM(CausalLM):
    def _divisor(self) -> float:
        return self.config.logits_scaling


class _Headless:
    """A model as its own `forward` sees it for one call, in which the head leaves its product to the loss."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head: Affine | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, x: Tensor) -> Tensor:
        self._head = as_linear(self._model.lm_head, x)
        return self._model.lm_head(x) if self._head is None else x.new_empty((*x.shape[:-1], 0))

    def loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        if self._head is None:
            return causal_lm_loss(logits, labels, vocab_size, **options)
        x, weight, bias = self._head
        if (divisor := self._model._divisor()) != 1:
            x, bias = x / divisor, bias if bias is None else bias / divisor
        settings = {"bias": bias, "softcap": self._model._softcap()}
        return _next_token_loss(nk.linear_cross_entropy, (x, weight), labels, settings, **options)
