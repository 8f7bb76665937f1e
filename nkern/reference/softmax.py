"""Softmax and its logarithm."""

import numpy as np

from nkern.reference.base import Array, Maybe, wide, wide_or


def softmax(x: Array, axis: int = -1, *, scale: float = 1.0, mask: Maybe = None) -> Array:
    logits = wide(x) * scale + wide_or(mask, 0)
    masses = np.exp(logits - logits.max(axis, keepdims=True, initial=-np.inf))
    return masses / masses.sum(axis, keepdims=True)


def softmax_bwd(grad: Array, y: Array, axis: int = -1, *, scale: float = 1.0) -> Array:
    grad, y = wide(grad), wide(y)
    return scale * y * (grad - (grad * y).sum(axis, keepdims=True))


def log_softmax(x: Array, axis: int = -1) -> Array:
    logits = wide(x) - wide(x).max(axis, keepdims=True, initial=-np.inf)
    return logits - np.log(np.exp(logits).sum(axis, keepdims=True))


def log_softmax_bwd(grad: Array, y: Array, axis: int = -1) -> Array:
    return wide(grad) - np.exp(wide(y)) * wide(grad).sum(axis, keepdims=True)
