"""LLVM scalars and vectors with Python's operators, so that a primitive reads as its formula."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from nkern.core.dtypes import FLOAT32, FLOAT64, INTEGERS, UINT8, DType

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()


def scalar_type(dtype: DType) -> ir.Type:
    """How `dtype` is held: 16-bit floats are plain bits until they are widened."""
    return F32 if dtype == FLOAT32 else F64 if dtype == FLOAT64 else ir.IntType(8 * dtype.itemsize)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[Any], **options: Any) -> Any:
    """Call a function of LLVM's or of a library's, declaring it if this is its first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [item.type for item in arguments]), name)
    return builder.call(function, arguments, **options)


def _arithmetic(real: str, integer: str) -> Callable[["Value", Any], "Value"]:
    def operate(self: "Value", other: Any) -> "Value":
        # "contract" allows fused multiply-adds, and nothing that would lose a NaN or an infinity.
        name, flags = (real, ("contract",)) if self.is_real else (integer, ())
        return self.new(getattr(self.builder, name)(self.raw, self.like(other).raw, flags=flags))

    return operate


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def compare(self: "Value", other: Any) -> "Value":
        emit = self.builder.fcmp_ordered if self.is_real else self.builder.icmp_signed
        return self.new(emit(symbol, self.raw, self.like(other).raw))

    return compare


class Value:
    """Python numbers in an expression take the type of the Value beside them."""

    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
        self.lanes: int | None = raw.type.count if isinstance(raw.type, ir.VectorType) else None
        self.element = raw.type.element if self.lanes else raw.type
        self.is_real = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __truediv__ = _arithmetic("fdiv", "udiv")
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __neg__(self) -> "Value":
        return self.like(-0.0) - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def like(self, other: Any) -> "Value":
        if isinstance(other, Value):
            return other
        number = float(other) if self.is_real else int(other)
        return self.new(ir.Constant(self.raw.type, [number] * self.lanes if self.lanes else number))

    def shaped(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        return self.new(getattr(self.builder, instruction)(self.raw, self.shaped(element)))

    def bits_as(self, element: ir.Type) -> "Value":
        return self.cast("bitcast", element)

    def is_nan(self) -> "Value":
        return self.new(self.builder.fcmp_unordered("uno", self.raw, self.raw))

    def choose(self, yes: Any, no: Any) -> "Value":
        """`yes` where this condition holds, and `no` elsewhere."""
        model = yes if isinstance(yes, Value) else no
        return self.new(self.builder.select(self.raw, model.like(yes).raw, model.like(no).raw))

    def intrinsic(self, name: str, *others: Any) -> "Value":
        """One of LLVM's floating-point intrinsics."""
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        return self.new(call(self.builder, f"llvm.{name}.{self.suffix}", self.raw.type, arguments))

    @property
    def suffix(self) -> str:
        """This type as LLVM spells it in an intrinsic's name."""
        return (f"v{self.lanes}" if self.lanes else "") + self.element.intrinsic_name

    def polynomial(self, coefficients: Sequence[float]) -> "Value":
        """With the constant term first."""
        result = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result * self + coefficient
        return result


def either(usual: Value, quickly: Callable[[], Value], carefully: Callable[[], Value]) -> Value:
    """Branch, expecting `usual` to hold. Unlike `Value.choose`, this works out only the side that is taken."""
    builder, results = usual.builder, []
    with builder.if_else(usual.raw, likely=True) as sides:
        for side, work_out in zip(sides, (quickly, carefully)):
            with side:
                results.append((work_out().raw, builder.block))
    merged = builder.phi(results[0][0].type)
    for result, block in results:
        merged.add_incoming(result, block)
    return usual.new(merged)


Conversion = Callable[[Value, DType], Value]


def convert(value: Value, source: DType, target: DType, widen: Conversion, narrow: Conversion) -> Value:
    """Stored elements of one dtype as those of another. `widen` and `narrow` are the target's 16-bit conversions."""
    if source == target:
        return value
    if source in INTEGERS and target in INTEGERS:
        grow = "zext" if source == UINT8 else "sext"
        return value.cast(grow if target.itemsize > source.itemsize else "trunc", scalar_type(target))
    if source in INTEGERS:
        real = value.cast("uitofp" if source == UINT8 else "sitofp", F32 if target == FLOAT32 else F64)
    else:
        real = widen(value, source)
    if target in INTEGERS:
        return _saturated(real, target)
    if target == FLOAT64:
        return real.cast("fpext", F64)
    if real.element == F64:
        real = real.cast("fptrunc", F32) if target == FLOAT32 else _rounded_to_odd(real)
    return narrow(real, target)


def _saturated(real: Value, target: DType) -> Value:
    limits = np.iinfo(target)
    whole = real.cast("fptoui" if target == UINT8 else "fptosi", scalar_type(target))
    inside = (real >= limits.max + 1).choose(limits.max, (real <= limits.min).choose(limits.min, whole))
    return real.is_nan().choose(0, inside)


def _rounded_to_odd(wide: Value) -> Value:
    """A float32 that rounds to 16 bits as the float64 itself would: two roundings to nearest can differ."""
    nearest = wide.cast("fptrunc", F32)
    back, exact = ((wide < 0).choose(-value, value) for value in (nearest.cast("fpext", F64), wide))
    bits = nearest.bits_as(I32)
    return (back > exact).choose((bits - 1) | 1, (back < exact).choose(bits | 1, bits)).bits_as(F32)
