"""The functions of a fused kernel that are the same on both Numba targets. Truth is 1 or 0."""

import math
from collections.abc import Callable

from nkern.core import polynomials as fits
from nkern.jit.values import F32, I32, I64, Value

SINE_REACH = 2.0**16
_PI_IN_FLOAT32 = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_PI_IN_FLOAT64 = (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33)


def negative(x: Value) -> Value:
    return -x


def sign(x: Value) -> Value:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


def maximum(a: Value, b: Value) -> Value:
    return b.is_nan().choose(b, (a < b).choose(b, a))


def minimum(a: Value, b: Value) -> Value:
    return b.is_nan().choose(b, (a > b).choose(b, a))


def less(a: Value, b: Value) -> Value:
    return (a < b).choose(a.like(1), 0)


def less_equal(a: Value, b: Value) -> Value:
    return (a <= b).choose(a.like(1), 0)


def equal(a: Value, b: Value) -> Value:
    return a.equals(b).choose(a.like(1), 0)


def where(condition: Value, yes: Value, no: Value) -> Value:
    return condition.equals(0).choose(no, yes)


def sine(x: Value, phase: float, fma: Callable[[Value, Value, Value], Value]) -> Value:
    """`sin(x + phase * pi)`, for x within SINE_REACH. `fma` must round once."""
    is_single = x.element == F32
    integer, shifter = (I32, 1.5 * 2**23) if is_single else (I64, 1.5 * 2**52)
    shifted = x * (1 / math.pi) + (phase or -0.0) + shifter  # Its low bits count the half turns.
    for part in _PI_IN_FLOAT32 if is_single else _PI_IN_FLOAT64:
        x = fma(shifted - shifter - phase, x.like(-part), x)
    x = (x.bits_as(integer) + (shifted.bits_as(integer) << integer.width - 1)).bits_as(x.element)
    return x * (x * x).polynomial(fits.SIN_OVER_X[: fits.SIN_TERMS if is_single else None])


COMPARING = maximum, minimum, less, less_equal, equal
