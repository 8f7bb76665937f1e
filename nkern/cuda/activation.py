"""Activations, their gradients given the result's `g`, and the kernels that apply them."""

import math
from typing import Any

from nkern.cuda.maths import exp, expm1, normal_tail
from nkern.cuda.memory import load, store
from nkern.cuda.records import Cursor, Tile
from nkern.cuda.tile import at_least, at_most, inlined, where

# Beyond this every curve here is flat or straight. Stopping at it keeps infinity from meeting a zero.
FAR = 1000.0
CUBIC = 0.044715
GELU_GAIN = 2 * math.sqrt(2 / math.pi)
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@inlined
def activate(x: Cursor, y: Cursor, parameter: Tile, function: Any, gradient: Any) -> None:
    store(y, function(load(x), parameter))


@inlined
def activate_bwd(grad: Cursor, x: Cursor, d_x: Cursor, parameter: Tile, function: Any, gradient: Any) -> None:
    store(d_x, gradient(load(x), load(grad), parameter))


@inlined
def gate(a: Cursor, b: Cursor, y: Cursor, parameter: Tile, function: Any, gradient: Any) -> None:
    store(y, function(load(a), parameter) * load(b))


@inlined
def gate_bwd(
    grad: Cursor, a: Cursor, b: Cursor, d_a: Cursor, d_b: Cursor, parameter: Tile, function: Any, gradient: Any
) -> None:
    g, x, factor = load(grad), load(a), load(b)
    store(d_a, gradient(x, g * factor, parameter))
    store(d_b, g * function(x, parameter))


@inlined
def _scaled(x: Tile, factor: Tile) -> Tile:
    """A factor of 0 makes the curve flat, and nothing gets through that: no infinity, and no NaN."""
    return where(factor == 0, 0.0, x * factor)


@inlined
def _near(x: Tile) -> Tile:
    return at_most(at_least(x, -FAR), FAR)


@inlined
def identity(x: Tile, _: Tile) -> Tile:
    return x


@inlined
def identity_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    return g


@inlined
def relu(x: Tile, _: Tile) -> Tile:
    return at_least(x, 0.0)


@inlined
def relu_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    return where(x > 0, g, at_least(x, 0.0))


@inlined
def sigmoid(x: Tile, _: Tile) -> Tile:
    return 1 / (1 + exp(-x))


@inlined
def sigmoid_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    e = exp(-abs(x))
    return g * (e / ((1 + e) * (1 + e)))


@inlined
def tanh(x: Tile, _: Tile) -> Tile:
    e = expm1(2 * at_most(x, 20.0))
    return e / (e + 2)


@inlined
def tanh_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    return 4 * sigmoid_grad(2 * x, g, _)


@inlined
def silu(x: Tile, _: Tile) -> Tile:
    return at_least(x, -FAR) / (1 + exp(-x))


@inlined
def silu_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    s = sigmoid(x, _)
    return g * (s + _near(x) * s * (1 - s))


@inlined
def squared_relu(x: Tile, _: Tile) -> Tile:
    return relu(x, _) * relu(x, _)


@inlined
def squared_relu_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    return relu_grad(x, 2 * x * g, _)


@inlined
def gelu(x: Tile, _: Tile) -> Tile:
    a = at_most(abs(x), FAR)
    return relu(x, _) - a * normal_tail(a)


@inlined
def gelu_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    a = at_most(abs(x), FAR)
    below = normal_tail(a) - a * NORMAL_PEAK * exp(-0.5 * a * a)
    return g * where(x > 0, 1 - below, below)


@inlined
def gelu_tanh(x: Tile, _: Tile) -> Tile:
    return at_least(x, -FAR) / (1 + exp(x * (-GELU_GAIN - GELU_GAIN * CUBIC * x * x)))


@inlined
def gelu_tanh_grad(x: Tile, g: Tile, _: Tile) -> Tile:
    x = _near(x)
    s = sigmoid(x * (GELU_GAIN + GELU_GAIN * CUBIC * x * x), _)
    return g * (s + x * s * (1 - s) * (GELU_GAIN + 3 * GELU_GAIN * CUBIC * x * x))


@inlined
def leaky_relu(x: Tile, negative_slope: Tile) -> Tile:
    return where(x < 0, _scaled(x, negative_slope), x)


@inlined
def leaky_relu_grad(x: Tile, g: Tile, negative_slope: Tile) -> Tile:
    return where(x < 0, _scaled(g, negative_slope), where(x >= 0, g, x))


@inlined
def elu(x: Tile, alpha: Tile) -> Tile:
    return where(x > 0, x, alpha * expm1(x))


@inlined
def elu_grad(x: Tile, g: Tile, alpha: Tile) -> Tile:
    return where(x > 0, g, _scaled(g, alpha) * exp(x))
