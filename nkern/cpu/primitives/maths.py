"""Transcendental primitives. LLVM would call libm a lane at a time; these polynomials stay in vectors."""

import math

from numba.core import cgutils

from nkern.core import polynomials as fits
from nkern.cpu.primitives.vector import lanewise
from nkern.jit.values import F32, F64, I32, I64, Value, call

_TAYLOR = tuple(1 / math.factorial(n) for n in range(17))
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # The first has 21 zero bits to spare.


def _power_of_two(exponent: Value) -> tuple[Value, Value]:
    """`n = round(exponent)` and `2**n`, which is 0 and infinity at the two ends of the exponent's range."""
    integer, mantissa, bias = (I32, 23, 127) if exponent.element == F32 else (I64, 52, 1023)
    shifter = 1.5 * 2**mantissa + bias  # Adding it leaves the biased, rounded exponent in the low bits.
    shifted = exponent + shifter
    return shifted - shifter, (shifted.bits_as(integer) << mantissa).bits_as(exponent.element)


def _exp_below_overflow(x: Value) -> Value:
    least = -709.0 if x.element == F64 else -88.0
    x = (x < least).choose(least, x)
    n, scale = _power_of_two(x * fits.LOG2_E)
    if x.element == F64:
        return (x - n * _LN2_HIGH - n * _LN2_LOW).polynomial(_TAYLOR[:14]) * scale
    return (x * fits.LOG2_E - n).polynomial(fits.EXP2) * scale


def exponential(x: Value) -> Value:
    most = 710.0 if x.element == F64 else 89.0
    return _exp_below_overflow((x > most).choose(most, x))


exp = lanewise(exponential)
"""Results below the least normal number are 0, and those in the top binade may be infinite."""
exp_of_negative = lanewise(_exp_below_overflow)
"""The same for x <= 0, a step shorter."""


def exponential_less_one(x: Value) -> Value:
    near_zero = x * x.polynomial(fits.EXPM1_OVER_X if x.element == F32 else _TAYLOR[1:])
    return (abs(x) < fits.EXPM1_REACH).choose(near_zero, exponential(x) - 1)


expm1 = lanewise(exponential_less_one)


def _log1p_near_zero(x: Value) -> Value:
    s = x / (x + 2)
    return 2 * s * (s * s).polynomial(fits.ATANH_OVER_X[: fits.ATANH_TERMS if x.element == F32 else None])


log1p_near_zero = lanewise(_log1p_near_zero)
"""log(1 + x), for x from -1/2 to 1."""


def logarithm(x: Value) -> Value:
    """For a positive, finite, normal x. Any other gives NaN."""
    integer, mantissa, bias = (I32, 23, 127) if x.element == F32 else (I64, 52, 1023)
    exponent = ((x * math.sqrt(0.5)).bits_as(integer) >> mantissa) - (bias - 1)
    near_one = (x.bits_as(integer) - (exponent << mantissa)).bits_as(x.element)
    found = exponent.cast("sitofp", x.element) * math.log(2) + _log1p_near_zero(near_one - 1)
    return ((x > 0) & (x < math.inf)).choose(found, math.nan)


log = lanewise(logarithm)


@lanewise
def normal_tail(a: Value) -> Value:
    """Phi(-a), for a >= 0."""
    if a.element == F64:
        return 0.5 * from_libm("erfc", a * math.sqrt(0.5))
    exponent = a.polynomial(fits.LOG2_NORMAL_TAIL)
    exponent = (exponent > -127).choose(exponent, -127)
    n, scale = _power_of_two(exponent)
    return (exponent - n).polynomial(fits.EXP2) * scale


@lanewise
def norm_scale(squares: Value) -> Value:
    """`1 / sqrt(squares)`, but NaN if they overflowed: 0 would pass for a result."""
    return (squares < math.inf).choose(squares.like(1) / squares.intrinsic("sqrt"), math.nan)


def from_libm(name: str, x: Value, *others: Value) -> Value:
    """A lane at a time, in float64."""
    builder, wide = x.builder, [each.cast("fpext", F64).raw for each in (x, *others)]
    places = [builder.bitcast(cgutils.alloca_once_value(builder, each), F64.as_pointer()) for each in wide]
    with cgutils.for_range(builder, I64(x.lanes)) as loop:
        lanes = [builder.gep(place, [loop.index]) for place in places]
        builder.store(call(builder, name, F64, [builder.load(lane) for lane in lanes]), lanes[0])
    return x.new(builder.load(builder.bitcast(places[0], wide[0].type.as_pointer()))).cast("fptrunc", x.element)
