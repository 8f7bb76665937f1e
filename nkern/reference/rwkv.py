"""The fused steps of `nkern.ops.recurrence.fused`."""

import numpy as np

from nkern.reference.activation import sigmoid
from nkern.reference.base import Array, wide
from nkern.reference.norm import layer_norm


def negative_exp(x: Array) -> Array:
    return -np.exp(wide(x))


def v7_activations(x: Array) -> Array:
    v, w, a, g = wide(x).swapaxes(0, 1)
    return np.stack([v, np.tanh(w), a, sigmoid(g)], 1)


def v7_inputs(rkv: Array, adapted: Array, first_v: Array, parameters: Array) -> tuple[Array, Array]:
    (_, k, v), (dv, dw, da, _) = wide(rkv).swapaxes(0, 1), wide(adapted).swapaxes(0, 1)
    v0, w0, a0, k_k, k_a = wide(parameters)
    rate, unit = sigmoid(a0 + da), k * k_k / np.maximum(np.linalg.norm(k * k_k, axis=-1, keepdims=True), 1e-12)
    kvab = [k * (1 + (rate - 1) * k_a), v + (wide(first_v) - v) * sigmoid(v0 + dv), -unit, unit * rate]
    return np.stack(kvab, 1), -sigmoid(w0 + dw) * np.exp(-0.5)


def v7_output(x: Array, r: Array, kvab: Array, gate: Array, parameters: Array, eps: float) -> Array:
    (k, v, _, _), (weight, bias, r_k) = wide(kvab).swapaxes(0, 1), wide(parameters)
    bonus = (wide(r) * k * r_k).sum(-1, keepdims=True)
    return (layer_norm(x, eps=eps) * weight + bias + bonus * v) * wide(gate)
