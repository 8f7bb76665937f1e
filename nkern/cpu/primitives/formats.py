"""Conversions between float32 and what is stored: 16-bit floats, held as bits, and the bytes of quantised weights."""

from functools import reduce
from operator import or_
from typing import Any

from llvmlite import ir

from nkern.core.dtypes import BFLOAT16, FLOAT16, UINT8, DType
from nkern.cpu.params import host
from nkern.cpu.primitives.vector import joined, pieces
from nkern.jit.values import F32, I1, I16, I32, Value, call, either

_HALF = ir.HalfType()
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL_HALF = 2.0**-14
_SUBNORMAL_OR_NAN = 0xA1  # To `vfpclassps`.


def widen(stored: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (stored.cast("zext", I32) << 16).bits_as(F32)
    if dtype == FLOAT16:
        return stored.bits_as(_HALF).cast("fpext", F32) if host.CONVERTS_HALVES else _widen_half(stored)
    if dtype == UINT8:
        return stored.cast("zext", I32).cast("sitofp", F32)
    return stored


def narrow(real: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return _narrow_natively(real) if host.HAS_BFLOAT16 and (real.lanes or 0) >= 32 else _narrow_on_bits(real)
    if dtype == FLOAT16:
        return real.cast("fptrunc", _HALF).bits_as(I16) if host.CONVERTS_HALVES else _narrow_half(real)
    return real


def _narrow_on_bits(real: Value) -> Value:
    bits = real.bits_as(I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return real.is_nan().choose(0x7FC0, rounded).cast("trunc", I16)


def _narrow_natively(real: Value) -> Value:
    """The instruction takes subnormal numbers for 0 and keeps a NaN's payload, so those go the long way."""
    builder, parts = real.builder, pieces(real, 16)

    def x86(name: str, result: ir.Type, *arguments: Any) -> Value:
        return real.new(call(builder, f"llvm.x86.{name}.512", result, arguments))

    def converted() -> Value:
        halves = ir.VectorType(I16, 32)
        return joined([x86("avx512bf16.cvtne2ps2bf16", halves, b.raw, a.raw) for a, b in zip(parts[::2], parts[1::2])])

    unusual = (x86("avx512.fpclass.ps", ir.VectorType(I1, 16), part.raw, I32(_SUBNORMAL_OR_NAN)) for part in parts)
    is_usual = real.new(builder.bitcast(reduce(or_, unusual).raw, I16)).equals(0)
    return either(is_usual, converted, lambda: _narrow_on_bits(real))


def _widen_half(stored: Value) -> Value:
    bits = stored.cast("zext", I32)
    size = bits & 0x7FFF
    subnormal = (size.cast("sitofp", F32) * 2.0**-24).bits_as(I32)
    normal = (size >= 0x7C00).choose((size << 13) | 0x7F800000, (size << 13) + _REBIAS)
    return ((size < 0x400).choose(subnormal, normal) | ((bits & 0x8000) << 16)).bits_as(F32)


def _narrow_half(real: Value) -> Value:
    size = abs(real)
    bits = size.bits_as(I32)
    normal = (bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits_as(I32) & 0x7FF  # Beside 0.5, a float32's last place is a half's least step.
    finite = (size >= 65520).choose(0x7C00, (size < _LEAST_NORMAL_HALF).choose(subnormal, normal))
    return (real.is_nan().choose(0x7E00, finite) | ((real.bits_as(I32) >> 16) & 0x8000)).cast("trunc", I16)
