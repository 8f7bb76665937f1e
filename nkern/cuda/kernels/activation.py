"""Activations, their gradients given the result's `g`, and the kernels that apply them."""

import math
from typing import Any

from numba import cuda

from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.maths import exp, expm1, log1p_near_zero, normal_tail
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.tile import clamp_max, clamp_min, where

# Beyond this every curve here is flat or straight. Stopping at it keeps infinity from meeting a zero.
FAR = 1000.0
CUBIC = 0.044715
GELU_GAIN = 2 * math.sqrt(2 / math.pi)
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@cuda.jit(device=True, forceinline=True)
def activate(x: Cursor, y: Cursor, parameters: Any, function: Any) -> None:
    store(y, function(load(x), *parameters))


@cuda.jit(device=True, forceinline=True)
def activate_bwd(grad: Cursor, x: Cursor, d_x: Cursor, parameters: Any, gradient: Any) -> None:
    store(d_x, gradient(load(x), load(grad), *parameters))


@cuda.jit(device=True, forceinline=True)
def gate(a: Cursor, b: Cursor, y: Cursor, parameters: Any, function: Any) -> None:
    store(y, function(load(a), *parameters) * load(b))


@cuda.jit(device=True, forceinline=True)
def gate_bwd(
    grad: Cursor,
    a: Cursor,
    b: Cursor,
    d_a: Cursor,
    d_b: Cursor,
    y: Cursor | None,
    parameters: Any,
    function: Any,
    gradient: Any,
) -> None:
    g, x, factor = load(grad), load(a), load(b)
    activated = function(x, *parameters)
    store(d_a, gradient(x, g * factor, *parameters))
    store(d_b, g * activated)
    store(y, activated * factor)


@cuda.jit(device=True, forceinline=True)
def _scaled(x: Tile, factor: Tile) -> Tile:
    """A factor of 0 makes the curve flat, and nothing gets through that: no infinity, and no NaN."""
    return where(factor == 0, 0.0, x * factor)


@cuda.jit(device=True, forceinline=True)
def _near(x: Tile) -> Tile:
    return clamp_max(clamp_min(x, -FAR), FAR)


@cuda.jit(device=True, forceinline=True)
def relu(x: Tile) -> Tile:
    return clamp_min(x, 0.0)


@cuda.jit(device=True, forceinline=True)
def relu_grad(x: Tile, g: Tile) -> Tile:
    return where(x > 0, g, clamp_min(x, 0.0))


@cuda.jit(device=True, forceinline=True)
def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + exp(-x))


@cuda.jit(device=True, forceinline=True)
def sigmoid_grad(x: Tile, g: Tile) -> Tile:
    e = exp(-abs(x))
    return g * (e / ((1 + e) * (1 + e)))


@cuda.jit(device=True, forceinline=True)
def tanh(x: Tile) -> Tile:
    e = expm1(2 * clamp_max(x, 20.0))
    return e / (e + 2)


@cuda.jit(device=True, forceinline=True)
def tanh_grad(x: Tile, g: Tile) -> Tile:
    return 4 * sigmoid_grad(2 * x, g)


@cuda.jit(device=True, forceinline=True)
def silu(x: Tile) -> Tile:
    return clamp_min(x, -FAR) / (1 + exp(-x))


@cuda.jit(device=True, forceinline=True)
def silu_grad(x: Tile, g: Tile) -> Tile:
    s = sigmoid(x)
    return g * (s + _near(x) * s * (1 - s))


@cuda.jit(device=True, forceinline=True)
def squared_relu(x: Tile) -> Tile:
    return relu(x) * relu(x)


@cuda.jit(device=True, forceinline=True)
def squared_relu_grad(x: Tile, g: Tile) -> Tile:
    return relu_grad(x, 2 * x * g)


@cuda.jit(device=True, forceinline=True)
def gelu(x: Tile) -> Tile:
    a = clamp_max(abs(x), FAR)
    return relu(x) - a * normal_tail(a)


@cuda.jit(device=True, forceinline=True)
def gelu_grad(x: Tile, g: Tile) -> Tile:
    a = clamp_max(abs(x), FAR)
    below = normal_tail(a) - a * NORMAL_PEAK * exp(-0.5 * a * a)
    return g * where(x > 0, 1 - below, below)


@cuda.jit(device=True, forceinline=True)
def gelu_tanh(x: Tile) -> Tile:
    return clamp_min(x, -FAR) / (1 + exp(x * (-GELU_GAIN - GELU_GAIN * CUBIC * x * x)))


@cuda.jit(device=True, forceinline=True)
def gelu_tanh_grad(x: Tile, g: Tile) -> Tile:
    x = _near(x)
    s = sigmoid(x * (GELU_GAIN + GELU_GAIN * CUBIC * x * x))
    return g * (s + x * s * (1 - s) * (GELU_GAIN + 3 * GELU_GAIN * CUBIC * x * x))


@cuda.jit(device=True, forceinline=True)
def leaky_relu(x: Tile, negative_slope: Tile) -> Tile:
    return where(x < 0, _scaled(x, negative_slope), x)


@cuda.jit(device=True, forceinline=True)
def leaky_relu_grad(x: Tile, g: Tile, negative_slope: Tile) -> Tile:
    return where(x < 0, _scaled(g, negative_slope), where(x >= 0, g, x))


@cuda.jit(device=True, forceinline=True)
def elu(x: Tile, alpha: Tile) -> Tile:
    return where(x > 0, x, alpha * expm1(x))


@cuda.jit(device=True, forceinline=True)
def elu_grad(x: Tile, g: Tile, alpha: Tile) -> Tile:
    return where(x > 0, g, _scaled(g, alpha) * exp(x))


@cuda.jit(device=True, forceinline=True)
def softplus(x: Tile) -> Tile:
    return relu(x) + log1p_near_zero(exp(-abs(x)))


@cuda.jit(device=True, forceinline=True)
def softplus_grad(x: Tile, g: Tile) -> Tile:
    return g * sigmoid(x)
