"""From a register of packed codes to Vectors of their values, without moving a code out of its lane.

A lane's 32 bits hold several neighbouring codes. So a register stands for as many Vectors, its *phases*: phase `j` has
the `j`th code of every lane.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nkern.cpu.params import host
from nkern.cpu.params.matmul import Coding
from nkern.cpu.primitives.access import Access
from nkern.cpu.primitives.vector import VectorType, joined, pieces, regrouped, shuffled, splat
from nkern.jit.lowering import Typed, field, field_type
from nkern.jit.values import F32, I8, I16, I32, Value, call

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


@intrinsic
def load_codes(typing: Any, low: Any, high: Any, k: Any, coding: Any) -> Typed:
    """The codes from column `k` on. With high bits each takes a byte, in a register of even ones or one of odd ones."""
    facts: Coding = coding.value
    lanes = facts.lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def read(kind: Any, line: Any) -> Value:
            return Access(builder, kind, line, builder.ashr(values[2], field(builder, kind, line, "shift"))).read()

        packed = read(low, values[0])
        registers = _with_high_bits(packed, read(high, values[1]), facts.high_bits) if facts.high_bits else [packed]
        words = [regrouped(register, I32) for register in registers]
        if facts.phases == 1:
            words = [
                _repeated(words[0], lanes) >> packed.new(ir.VectorType(I32, lanes)([*range(0, 32, 4)] * (lanes // 8)))
            ]
        return context.make_tuple(builder, signature.return_type, [word.raw for word in words])

    result = types.UniTuple(VectorType("int32", lanes), 2 if facts.high_bits else 1)
    return result(low, high, types.int64, coding), emit


def _with_high_bits(packed: Value, high: Value, count: int) -> list[Value]:
    """One multiplication moves each code's high bits to its byte."""
    lane = ir.IntType(32 // count)  # The low bits of the codes that share a byte of `high`.
    low, high, places = regrouped(packed, lane), high.cast("zext", lane), range(lane.width // 8)
    nibbles = sum(15 << 8 * byte for byte in places)

    def joined(parity: int) -> Value:
        own = sum((1 << count) - 1 << (2 * byte + parity) * count for byte in places)
        moved = (high & own) * sum(1 << 8 * byte + 4 - (2 * byte + parity) * count for byte in places)
        return low >> 4 * parity & nibbles | moved & sum((1 << count) - 1 << 8 * byte + 4 for byte in places)

    return [joined(0), joined(1)]


@intrinsic
def spread(typing: Any, vector: Any, coding: Any) -> Typed:
    """A Vector of one number for each block, with each repeated for the lanes that hold the block's codes."""
    lanes = coding.value.lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _repeated(Value(builder, values[0]), lanes).raw

    return VectorType("float32", lanes)(vector, coding), emit


@intrinsic
def values_at(typing: Any, run: Any, phase: Any) -> Typed:
    """What a phase of a Run's codes stand for, before scale and offset."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _values(builder, run, *values).raw

    return field_type(run, "scale")(run, types.int64), emit


@intrinsic
def weights_at(typing: Any, run: Any, phase: Any) -> Typed:
    """A phase of a Run's weights. A Vector is its own only phase."""
    if isinstance(run, VectorType):
        return run(run, types.int64), lambda *call: call[3][0]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scale, offset = (field(builder, run, values[0], name) for name in ("scale", "offset"))
        scaled = _values(builder, run, *values) * Value(builder, scale)
        return (scaled if field_type(run, "offset") == types.none else scaled + Value(builder, offset)).raw

    return field_type(run, "scale")(run, types.int64), emit


def _values(builder: ir.IRBuilder, kind: Any, run: Any, number: Any) -> Value:
    coding: Coding = field_type(kind, "coding").value
    words = [Value(builder, word) for word in cgutils.unpack_tuple(builder, field(builder, kind, run, "codes"))]
    phase = splat(Value(builder, number).cast("trunc", I32), coding.lanes)
    if coding.high_bits:
        word, place = (phase & 1).equals(0).choose(*words), (phase >> 1) * 8
    else:
        word, place = words[0], phase * coding.bits
    if coding.levels:
        return _picked(coding.levels, word, place)
    count = 1 << coding.bits + coding.high_bits
    if host.HAS_MASKS and count <= 32:  # A table takes fewer registers than the masks below.
        return _picked([float(code - coding.zero) for code in range(count)], word, place)
    if coding.high_bits and not coding.zero:
        return _byte_at(word, place).cast("sitofp", F32)
    # Under the right exponent, a code that lies in the mantissa is added to a power of two. One mask makes both,
    # unless LLVM sees through the fence and applies the exponent apart.
    upper, place = place >= 16, place & 15
    half = upper.choose(word.like(-1).intrinsic("fshr", word, 16), word | -1 << _MANTISSA_BITS)
    half = half.bits_as(F32).intrinsic("arithmetic.fence").bits_as(I32)
    power = _EXPONENT_BIAS + _MANTISSA_BITS - place << _MANTISSA_BITS
    biased = half & (power | place.like(count - 1) << place)
    return biased.bits_as(F32) - (power.bits_as(F32) + coding.zero)


def _byte_at(word: Value, place: Value) -> Value:
    """`word >> place & 255` as one shuffle, once `place` is known."""
    found, octets = word & 255, regrouped(word, I8)
    size = octets.lanes or 0
    for byte in range(1, 4):
        order = [size if i % 4 else i + byte for i in range(size)]
        found = place.equals(8 * byte).choose(regrouped(shuffled(octets, octets.like(0), order), I32), found)
    return found


def _picked(entries: Sequence[float], word: Value, place: Value) -> Value:
    """Among 16 numbers, or 32 with AVX-512, by each lane's bits from `place` on."""
    builder, lanes, indices = word.builder, word.lanes or 0, word >> place
    if host.HAS_MASKS and lanes == 16:
        name = "vpermi2var.ps" if len(entries) > 16 else "permvar.sf"
        table, *more = (ir.VectorType(F32, lanes)(list(entries[i : i + lanes])) for i in range(0, len(entries), lanes))
        return word.new(call(builder, f"llvm.x86.avx512.{name}.512", table.type, [table, indices.raw, *more]))
    if host.SHUFFLES_BYTES and lanes == 8:
        return _picked_by_bytes(entries, word, place)
    if lanes > 8:
        return joined([_picked(entries, *half) for half in zip(pieces(word, lanes // 2), pieces(place, lanes // 2))])
    table = cgutils.global_constant(builder, "entries", ir.ArrayType(F32, len(entries))(list(entries)))
    result, places = ir.VectorType(F32, lanes)(None), (indices & 15).raw
    for lane in map(I32, range(lanes)):
        place = builder.gep(table, [I32(0), builder.extract_element(places, lane)])
        result = builder.insert_element(result, builder.load(place), lane)
    return indices.new(result)


def _picked_by_bytes(entries: Sequence[float], word: Value, place: Value) -> Value:
    """AVX2 permutes lanes slowly, but looks up 32 bytes at once. So each byte of the numbers has a table of its own.

    Four phases share those lookups. The codes are first put in the order that joining the bytes undoes.
    """
    octets = regrouped(word, I8)
    by_phase = regrouped(shuffled(octets, octets, [i // 16 * 16 + i % 4 * 4 + i % 16 // 4 for i in range(32)]), I32)
    codes = regrouped(by_phase >> (place & 4) & 0x0F0F0F0F, I8)

    def looked_up(table: np.ndarray) -> Value:
        arguments = codes.raw.type(table.tolist() * 2), codes.raw
        return codes.new(call(word.builder, "llvm.x86.avx2.pshuf.b", codes.raw.type, arguments))

    tables = np.array(entries, "<f4").view(np.int8).reshape(-1, 4).T
    a, b, c, d = (looked_up(table) if table.any() else codes.like(0) for table in tables)
    low, high = (regrouped(_unpacked(*pair, place >= 16), I16) for pair in [(a, b), (c, d)])
    return _unpacked(low, high, place & 8 > 0).bits_as(F32)


def _unpacked(low: Value, high: Value, upper: Value) -> Value:
    """`punpckl` or `punpckh`, as words: it interleaves the lower or the upper half of each 16 bytes."""
    count = low.lanes or 0
    side = count // 2
    order = [i // side * side + i % side // 2 + i % 2 * count for i in range(count)]
    return upper.choose(*(regrouped(shuffled(low, high, [i + start for i in order]), I32) for start in (side // 2, 0)))


def _repeated(vector: Value, lanes: int) -> Value:
    return shuffled(vector, vector, [lane * (vector.lanes or 0) // lanes for lane in range(lanes)])
