"""Activations, their gradients given the result's `g`, and the kernels that apply them."""

import math
from typing import Any

from numba import njit

from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.maths import exp, exp_of_negative, expm1, log1p_near_zero, normal_tail
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.vector import INLINE, clamp_max, clamp_min, where

# Beyond this every curve here is flat or straight. Stopping at it keeps infinity from meeting a zero.
FAR = 1000.0
CUBIC = 0.044715
GELU_GAIN = 2 * math.sqrt(2 / math.pi)
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@njit(**INLINE)
def activate(j: int, x: Line, y: Line, parameters: Any, function: Any) -> None:
    store(y, j, function(load(x, j), *parameters))


@njit(**INLINE)
def activate_bwd(j: int, grad: Line, x: Line, d_x: Line, parameters: Any, gradient: Any) -> None:
    store(d_x, j, gradient(load(x, j), load(grad, j), *parameters))


@njit(**INLINE)
def gate(j: int, a: Line, b: Line, y: Line, parameters: Any, function: Any) -> None:
    store(y, j, function(load(a, j), *parameters) * load(b, j))


@njit(**INLINE)
def gate_bwd(
    j: int,
    grad: Line,
    a: Line,
    b: Line,
    d_a: Line,
    d_b: Line,
    y: Line | None,
    parameters: Any,
    function: Any,
    gradient: Any,
) -> None:
    g, x, factor = load(grad, j), load(a, j), load(b, j)
    activated = function(x, *parameters)
    store(d_a, j, gradient(x, g * factor, *parameters))
    store(d_b, j, g * activated)
    store(y, j, activated * factor)


@njit(**INLINE)
def _scaled(x: Vector, factor: Vector) -> Vector:
    """A factor of 0 makes the curve flat, and nothing gets through that: no infinity, and no NaN."""
    return where(factor == 0, 0.0, x * factor)


@njit(**INLINE)
def _near(x: Vector) -> Vector:
    return clamp_max(clamp_min(x, -FAR), FAR)


@njit(**INLINE)
def relu(x: Vector) -> Vector:
    return clamp_min(x, 0.0)


@njit(**INLINE)
def relu_grad(x: Vector, g: Vector) -> Vector:
    return where(x > 0, g, clamp_min(x, 0.0))


@njit(**INLINE)
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@njit(**INLINE)
def sigmoid_grad(x: Vector, g: Vector) -> Vector:
    e = exp_of_negative(-abs(x))
    return g * (e / ((1 + e) * (1 + e)))


@njit(**INLINE)
def tanh(x: Vector) -> Vector:
    e = expm1(2 * clamp_max(x, 20.0))
    return e / (e + 2)


@njit(**INLINE)
def tanh_grad(x: Vector, g: Vector) -> Vector:
    return 4 * sigmoid_grad(2 * x, g)


@njit(**INLINE)
def silu(x: Vector) -> Vector:
    return clamp_min(x, -FAR) / (1 + exp(-x))


@njit(**INLINE)
def silu_grad(x: Vector, g: Vector) -> Vector:
    s = sigmoid(x)
    return g * (s + _near(x) * s * (1 - s))


@njit(**INLINE)
def squared_relu(x: Vector) -> Vector:
    return relu(x) * relu(x)


@njit(**INLINE)
def squared_relu_grad(x: Vector, g: Vector) -> Vector:
    return relu_grad(x, 2 * x * g)


@njit(**INLINE)
def gelu(x: Vector) -> Vector:
    a = clamp_max(abs(x), FAR)
    return relu(x) - a * normal_tail(a)


@njit(**INLINE)
def gelu_grad(x: Vector, g: Vector) -> Vector:
    a = clamp_max(abs(x), FAR)
    below = normal_tail(a) - a * NORMAL_PEAK * exp_of_negative(-0.5 * a * a)
    return g * where(x > 0, 1 - below, below)


@njit(**INLINE)
def gelu_tanh(x: Vector) -> Vector:
    return clamp_min(x, -FAR) / (1 + exp(x * (-GELU_GAIN - GELU_GAIN * CUBIC * x * x)))


@njit(**INLINE)
def gelu_tanh_grad(x: Vector, g: Vector) -> Vector:
    x = _near(x)
    s = sigmoid(x * (GELU_GAIN + GELU_GAIN * CUBIC * x * x))
    return g * (s + x * s * (1 - s) * (GELU_GAIN + 3 * GELU_GAIN * CUBIC * x * x))


@njit(**INLINE)
def leaky_relu(x: Vector, negative_slope: Vector) -> Vector:
    return where(x < 0, _scaled(x, negative_slope), x)


@njit(**INLINE)
def leaky_relu_grad(x: Vector, g: Vector, negative_slope: Vector) -> Vector:
    return where(x < 0, _scaled(g, negative_slope), where(x >= 0, g, x))


@njit(**INLINE)
def elu(x: Vector, alpha: Vector) -> Vector:
    return where(x > 0, x, alpha * expm1(x))


@njit(**INLINE)
def elu_grad(x: Vector, g: Vector, alpha: Vector) -> Vector:
    return where(x > 0, g, _scaled(g, alpha) * exp(x))


@njit(**INLINE)
def softplus(x: Vector) -> Vector:
    return relu(x) + log1p_near_zero(exp_of_negative(-abs(x)))


@njit(**INLINE)
def softplus_grad(x: Vector, g: Vector) -> Vector:
    return g * sigmoid(x)
