"""Stored elements as numbers, and as the words that loads and stores move."""

from collections.abc import Sequence

from llvmlite import ir

from nkern.core.dtypes import BFLOAT16, FLOAT16, UINT8, DType
from nkern.cuda.params.hardware import AMPERE
from nkern.cuda.primitives.ptx import pure
from nkern.jit.values import F32, I8, I16, I32, Value, scalar_type

NAMES = {FLOAT16: "f16", BFLOAT16: "bf16"}


def widen(stored: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (stored.cast("zext", I32) << 16).bits_as(F32)
    return pure("cvt.f32.f16 $0, $1;", F32, stored) if dtype == FLOAT16 else stored


def narrow(real: Value, dtype: DType, capability: int) -> Value:
    """Round to nearest even. Only a truth, 1 or 0, is stored as a byte."""
    if dtype == UINT8:
        return (real > 0).cast("zext", I8)
    if dtype not in NAMES:
        return real
    if dtype == FLOAT16 or capability >= AMPERE:
        return pure(f"cvt.rn.{NAMES[dtype]}.f32 $0, $1;", I16, real)
    bits = real.bits_as(I32)
    return real.is_nan().choose(0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast("trunc", I16)


def word_type(dtype: DType, count: int) -> ir.IntType:
    """The unit in which `count` neighbours travel: small elements share a 32-bit register."""
    return ir.IntType(8 * max(dtype.itemsize, min(dtype.itemsize * count, 4)))


def packed(stored: Sequence[Value], dtype: DType) -> list[Value]:
    """Neighbouring elements as words."""
    word, bits = word_type(dtype, len(stored)), 8 * dtype.itemsize
    share = word.width // bits
    parts = [item.bits_as(ir.IntType(bits)).cast("zext", word) << bits * (i % share) for i, item in enumerate(stored)]
    return [sum(parts[i + 1 : i + share], parts[i]) for i in range(0, len(parts), share)]


def unpacked(words: Sequence[Value], dtype: DType) -> list[Value]:
    bits = 8 * dtype.itemsize
    parts = [word >> shift for word in words for shift in range(0, word.element.width, bits)]
    return [part.cast("trunc", ir.IntType(bits)).bits_as(scalar_type(dtype)) for part in parts]


def encoded(reals: Sequence[Value], dtype: DType, capability: int) -> list[Value]:
    """Neighbouring numbers, rounded, as words."""
    if dtype in NAMES and len(reals) > 1 and capability >= AMPERE:
        return [pure(f"cvt.rn.{NAMES[dtype]}x2.f32 $0, $2, $1;", I32, *pair) for pair in zip(reals[::2], reals[1::2])]
    return packed([narrow(real, dtype, capability) for real in reals], dtype)


def decoded(words: Sequence[Value], dtype: DType) -> list[Value]:
    return [widen(stored, dtype) for stored in unpacked(words, dtype)]
