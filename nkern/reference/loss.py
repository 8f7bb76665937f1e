"""The losses."""

from typing import Any

import numpy as np

from nkern.reference.base import Array, Maybe, wide
from nkern.reference.matmul import linear
from nkern.reference.softmax import log_softmax


def _token_losses(
    logits: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> tuple[Array, Array]:
    """Each token's share of the loss, and the gradient of that."""
    x, classes, label = wide(logits), logits.shape[-1], np.asarray(target, np.int64)[..., None]
    z = x if softcap is None else np.where(x == -np.inf, x, softcap * np.tanh(x / softcap))
    log_p, lse = log_softmax(z), np.logaddexp.reduce(z, -1, keepdims=True)
    wanted = (np.arange(classes) == label) * (1 - label_smoothing) + label_smoothing / max(classes, 1)
    losses = z_loss * lse**2 - (wanted * np.where(wanted > 0, log_p, 0)).sum(-1, keepdims=True)
    slopes = (np.exp(log_p) * (1 + 2 * z_loss * lse) - wanted) / (1 if softcap is None else np.cosh(x / softcap) ** 2)
    counted, valid = label != ignore_index, (label >= 0) & (label < classes)
    count = max(counted.sum(), 1) if reduction == "mean" else 1
    losses, slopes = (np.where(counted, np.where(valid, each, np.nan), 0) / count for each in (losses, slopes))
    return losses[..., 0], slopes


def cross_entropy(logits: Array, target: Array, **options: Any) -> Array:
    losses, reduction = _token_losses(logits, target, **options)[0], options.get("reduction", "mean")
    if reduction == "mean" and (np.asarray(target, np.int64) == options.get("ignore_index", -100)).all():
        return np.array(np.nan)
    return losses if reduction == "none" else np.asarray(losses.sum())


def cross_entropy_bwd(grad: Array, logits: Array, target: Array, **options: Any) -> Array:
    return wide(grad)[..., None] * _token_losses(logits, target, **options)[1]


def linear_cross_entropy(x: Array, weight: Array, target: Array, bias: Maybe = None, **options: Any) -> Array:
    return cross_entropy(linear(x, weight, bias), target, **options)


def linear_cross_entropy_bwd(
    grad: Array, x: Array, weight: Array, target: Array, bias: Maybe = None, **options: Any
) -> tuple[Array, Array, Maybe]:
    d_logits, tokens = cross_entropy_bwd(grad, linear(x, weight, bias), target, **options), tuple(range(x.ndim - 1))
    d_bias = None if bias is None else d_logits.sum(tokens)
    return d_logits @ wide(weight), np.tensordot(d_logits, wide(x), (tokens, tokens)), d_bias
