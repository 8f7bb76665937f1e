"""Transcendental primitives: the special-function unit for float32, and NVIDIA's libdevice for float64."""

import math
from typing import Any

from numba.cuda.extending import intrinsic

from nkern.core import polynomials as fits
from nkern.cuda.primitives.ptx import libdevice, pure
from nkern.cuda.primitives.tile import TileType, elementwise
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, F64, I32, I64, Value


def _exp2(x: Value) -> Value:
    return pure("ex2.approx.ftz.f32 $0, $1;", F32, x)


def _exp(x: Value) -> Value:
    return libdevice("exp", x) if x.element == F64 else _exp2(x * fits.LOG2_E)


exp = elementwise(_exp)
"""In float32, results below the least normal number are 0."""


@elementwise
def exp2(x: Value) -> Value:
    return libdevice("exp2", x) if x.element == F64 else _exp2(x)


@elementwise
def expm1(x: Value) -> Value:
    if x.element == F64:
        return libdevice("expm1", x)
    return (libdevice("fabs", x) < fits.EXPM1_REACH).choose(x * x.polynomial(fits.EXPM1_OVER_X), _exp(x) - 1)


@elementwise
def log1p_near_zero(x: Value) -> Value:
    """log(1 + x), for x from -1/2 to 1."""
    if x.element == F64:
        return libdevice("log1p", x)
    s = pure("div.approx.f32 $0, $1, $2;", F32, x, x + 2)
    return 2 * s * (s * s).polynomial(fits.ATANH_OVER_X[: fits.ATANH_TERMS])


@elementwise
def log(x: Value) -> Value:
    return libdevice("log", x)


@elementwise
def normal_tail(a: Value) -> Value:
    """Phi(-a), for a >= 0."""
    if a.element == F64:
        return 0.5 * libdevice("erfc", a * math.sqrt(0.5))
    return _exp2(a.polynomial(fits.LOG2_NORMAL_TAIL))


@elementwise
def norm_scale(squares: Value) -> Value:
    """`1 / sqrt(squares)`, but NaN if they overflowed: 0 would pass for a result."""
    return (squares < math.inf).choose(libdevice("rsqrt", squares), math.nan)


@elementwise
def fma(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, which the compiler may not merge with the arithmetic that follows."""
    return libdevice("fma", a, b, c)


@elementwise
def plus(a: Value, b: Value) -> Value:
    return a + b


@elementwise
def greater(a: Value, b: Value) -> Value:
    """The greater of two numbers, passing over NaN."""
    return libdevice("fmax", a, b)


@elementwise
def high_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of an unsigned product."""
    return pure("mul.hi.u64 $0, $1, $2;", I64, a, b)


@elementwise
def short_quotient(number: Value, multiplier: Value, shift: Value) -> Value:
    """`number * multiplier >> 31 + shift`, in 32-bit arithmetic."""
    number, multiplier, shift = (value.cast("trunc", I32) for value in (number, multiplier, shift))
    return (pure("mul.hi.u32 $0, $1, $2;", I32, number << 1, multiplier) >> shift).cast("zext", I64)


@intrinsic
def from_bits(typing: Any, bits: TileType, model: TileType) -> Typed:
    """The numbers of `model`'s dtype that have these bits."""
    result, real = TileType(model.dtype, bits.vectors, bits.vec), model.array.element

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = bits.unpack(builder, values[0])
        return result.pack([word.cast("trunc", I64 if real == F64 else I32).bits_as(real) for word in words])

    return result(bits, model), emit
