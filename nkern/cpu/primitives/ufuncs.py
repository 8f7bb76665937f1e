"""NumPy's functions for fused kernels, with its results at 0, at infinities and outside their domains."""

import math
from collections.abc import Callable

from nkern.cpu.primitives import maths
from nkern.cpu.primitives.vector import lanewise
from nkern.jit import ufuncs as shared
from nkern.jit.values import F32, F64, I1, I32, Value, call, either


def _unmerged(instruction: str) -> Callable[[Value, Value], Value]:
    """With no fused multiply-add, a value is the same in each loop that works it out, and cancels with its maximum."""
    return lambda a, b: a.new(getattr(a.builder, instruction)(a.raw, b.raw))


negative, sign, where = lanewise(shared.negative), lanewise(shared.sign), lanewise(shared.where)
maximum, minimum, less, less_equal, equal = map(lanewise, shared.COMPARING)
add, subtract, multiply, divide = (lanewise(_unmerged(name)) for name in ("fadd", "fsub", "fmul", "fdiv"))
absolute = lanewise(lambda x: abs(x))
sqrt = lanewise(lambda x: x.intrinsic("sqrt"))


def _to_the_top(growth: Callable[[Value], Value], x: Value) -> Value:
    """An exponential that would overflow within the top binade."""
    is_high = x > (709 if x.element == F64 else 88)
    y = growth(is_high.choose(x - 1, x))
    return is_high.choose(y * math.e, y)


exp = lanewise(lambda x: _to_the_top(maths.exponential, x))
exp_of_negative = maths.exp_of_negative
expm1 = lanewise(lambda x: _to_the_top(maths.exponential_less_one, x))


def _log(x: Value) -> Value:
    is_tiny = x < (2.0**-1000 if x.element == F64 else 2.0**-100)
    y = maths.logarithm(is_tiny.choose(x * 2.0**64, x))
    y = is_tiny.choose(y - 64 * math.log(2), y)
    return x.equals(0).choose(-math.inf, x.equals(math.inf).choose(x, y))


log = lanewise(_log)


@lanewise
def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = ((rounded > 0) & (rounded < math.inf)).choose((x - (rounded - 1)) / rounded, 0)
    return _log(rounded) + lost


def _sine(name: str, phase: float, x: Value) -> Value:
    """`sin(x + phase * pi)`, which libm calls `name`."""

    def reduced() -> Value:
        return shared.sine(x, phase, lambda a, b, c: a.intrinsic("fma", b, c))

    is_far = abs(x) > shared.SINE_REACH
    any_far = x.new(call(x.builder, f"llvm.vector.reduce.or.v{x.lanes}i1", I1, [is_far.raw]))
    return either(any_far.equals(0), reduced, lambda: is_far.choose(maths.from_libm(name, x), reduced()))


sin, cos = lanewise(lambda x: _sine("sin", 0.0, x)), lanewise(lambda x: _sine("cos", 0.5, x))


@lanewise
def power(x: Value, y: Value) -> Value:
    """float32 goes by way of float64, as the exponential multiplies its argument's error."""
    if x.element == F64:
        return maths.from_libm("pow", x, y)
    size = maths.exponential(y.cast("fpext", F64) * _log(abs(x).cast("fpext", F64))).cast("fptrunc", F32)
    size = (y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))).choose(1, size)
    is_fraction, is_odd = y.intrinsic("floor") < y, (0.5 * y - (0.5 * y).intrinsic("floor")).equals(0.5)
    signed = (is_odd & (x.bits_as(I32) < 0)).choose(-size, size)
    return (is_fraction & (x < 0) & (x > -math.inf)).choose(math.nan, signed)
