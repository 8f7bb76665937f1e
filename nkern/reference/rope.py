"""Rotary embeddings, as a product of complex numbers."""

import numpy as np

from nkern.reference.base import Array, Maybe, wide


def rope(x: Array, cos: Array, sin: Array, *, positions: Maybe = None, interleaved: bool = False) -> Array:
    y, turns, pairs = wide(x), wide(cos) + 1j * wide(sin), np.arange(np.shape(cos)[-1])
    turns = turns[..., : y.shape[-3], :] if positions is None else turns[positions]
    a, b = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (y[..., a] + 1j * y[..., b]) * turns[..., None, :]
    y[..., a], y[..., b] = turned.real, turned.imag
    return y


def rope_bwd(grad: Array, cos: Array, sin: Array, *, positions: Maybe = None, interleaved: bool = False) -> Array:
    return rope(grad, cos, -wide(sin), positions=positions, interleaved=interleaved)
