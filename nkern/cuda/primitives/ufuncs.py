"""NumPy's functions for fused kernels, with its results at 0, at infinities and outside their domains."""

from functools import partial
from typing import Any

from nkern.cuda.primitives import maths
from nkern.cuda.primitives.ptx import libdevice, pure
from nkern.cuda.primitives.tile import elementwise
from nkern.jit import ufuncs as shared
from nkern.jit.values import F64, Value, either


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

    is_near, fma = libdevice("fabs", x) < shared.SINE_REACH, partial(libdevice, "fma")
    return either(is_near, lambda: shared.sine(x, phase, fma), lambda: libdevice(name, x))


sin, cos = elementwise(lambda x: _sine("sin", 0.0, x)), elementwise(lambda x: _sine("cos", 0.5, x))
