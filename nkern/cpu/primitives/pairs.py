"""Primitives on words: Vectors in which a lane's 32 bits are two bfloat16 numbers, the earlier in the low half."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nkern.cpu.primitives.vector import joined, lanewise, pieces, regrouped, splat
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, I16, I32, I64, Value, call

_LANES = 16
_UPPER = -1 << 16


@lanewise
def paired(earlier: Value, later: Value) -> Value:
    """The words of numbers that bfloat16 holds exactly."""
    return (earlier.bits_as(I32) >> 16 | later.bits_as(I32)).bits_as(F32)


@intrinsic
def half_of(typing: Any, words: Any, k: Any) -> Typed:
    """The later numbers if `k` is even, and otherwise the earlier: the order in which `add_pairs` takes them."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = splat((Value(builder, values[1]).cast("trunc", I32) & 1) * 16, words.lanes)
        return (Value(builder, values[0]).bits_as(I32) << places & _UPPER).bits_as(F32).raw

    return words(words, types.int64), emit


@intrinsic
def add_pairs(typing: Any, sums: Any, left: Any, right: Any) -> Typed:
    """Each of `sums`, plus both products of one of `left` with `right`. Subnormal numbers count as 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def added(total: Any, words: Any) -> Any:
            factors = (pieces(Value(builder, each).bits_as(I32), _LANES) for each in (words, values[2]))
            return joined([*map(_dot, pieces(Value(builder, total), _LANES), *factors)]).raw

        totals, rows = (cgutils.unpack_tuple(builder, block) for block in values[:2])
        return context.make_tuple(builder, sums, [*map(added, totals, rows)])

    return sums(sums, left, right), emit


def _dot(total: Value, a: Value, b: Value) -> Value:
    return total.new(call(total.builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, [total.raw, a.raw, b.raw]))


@lanewise
def keys_of(words: Value) -> Value:
    """They order the numbers by size, but for 0, which comes last."""
    return regrouped((regrouped(words, I16) << 1) - 1, F32)


@lanewise
def lesser(keys: Value, others: Value) -> Value:
    return regrouped(regrouped(keys, I16).intrinsic("umin", regrouped(others, I16)), F32)


@intrinsic
def exponent_of_least(typing: Any, keys: Any) -> Typed:
    """It is 1 too low for a power of two, and -127 for a subnormal number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = regrouped(Value(builder, values[0]), I16)
        least = halves.new(call(builder, f"llvm.vector.reduce.umin.{halves.suffix}", I16, [halves.raw]))
        return ((least >> 8).cast("zext", I64) - 127).raw

    return types.int64(keys), emit
