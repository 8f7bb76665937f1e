"""NumPy's functions for fused kernels, with its results at 0, at infinities and outside their domains."""

import math
from typing import Any

from nkern.core import polynomials as fits
from nkern.cuda.primitives import maths
from nkern.cuda.primitives.ptx import libdevice, pure
from nkern.cuda.primitives.tile import elementwise
from nkern.jit import ufuncs as shared
from nkern.jit.values import F32, F64, I32, Value, either

_PI = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)  # In float32.
_MOST_REDUCED = 2.0**16


def _instruction(name: str, form: str, *operands: Value) -> Value:
    """In this `form` for float32. With ".rn" it is never merged, so a value cancels with its own maximum."""
    kind, registers = operands[0].element, ", ".join(f"${i}" for i in range(len(operands) + 1))
    return pure(f"{name}.{'rn.f64' if kind == F64 else f'{form}.f32'} {registers};", kind, *operands)


def _binary(name: str, form: str) -> Any:
    return elementwise(lambda a, b: _instruction(name, form, a, b))


def _from_libdevice(name: str) -> Any:
    return elementwise(lambda x: libdevice(name, x))


negative, sign, where = elementwise(shared.negative), elementwise(shared.sign), elementwise(shared.where)
maximum, minimum, less, less_equal, equal = map(elementwise, shared.COMPARING)
add, subtract, multiply = (_binary(name, "rn") for name in ("add", "sub", "mul"))
exp, exp_of_negative, expm1 = maths.exp, maths.exp, maths.expm1
divide = _binary("div", "full")
sqrt = elementwise(lambda x: _instruction("sqrt", "approx", x))
absolute, log, log1p = map(_from_libdevice, ("fabs", "log", "log1p"))
power = elementwise(lambda x, y: libdevice("pow", x, y))


def _sine(name: str, phase: float, x: Value) -> Value:
    """`sin(x + phase * pi)`. libdevice's, which it calls `name`, takes twice the instructions."""

    def reduced() -> Value:
        shifter = 1.5 * 2**23
        shifted = x * (1 / math.pi) + (phase or -0.0) + shifter  # Its low bits count the half turns.
        turns, r = shifted - shifter - phase, x
        for part in _PI:
            r = libdevice("fma", turns, x.like(-part), r)
        r = (r.bits_as(I32) + (shifted.bits_as(I32) << 31)).bits_as(F32)
        return r * (r * r).polynomial(fits.SIN_OVER_X[: fits.SIN_TERMS])

    if x.element == F64:
        return libdevice(name, x)
    return either(libdevice("fabs", x) < _MOST_REDUCED, reduced, lambda: libdevice(name, x))


sin, cos = elementwise(lambda x: _sine("sin", 0.0, x)), elementwise(lambda x: _sine("cos", 0.5, x))
