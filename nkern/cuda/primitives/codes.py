"""Reading a quantised weight's codes and factors as numbers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cuda.extending import intrinsic

from nkern.core.dtypes import FLOAT32, DType
from nkern.cuda.params.hardware import AMPERE, PAIRS
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.quantized import BYTE_UNITS, PAIR_BIASES, PIECE, CodeSpec
from nkern.cuda.primitives import formats, ptx
from nkern.cuda.primitives.memory import Access, spec_of, tile_of
from nkern.cuda.primitives.threads import shared_address
from nkern.cuda.primitives.tile import TileType
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, I32, Value, convert

Byte = tuple[Value, int]
"""A word, and which of its bytes holds a code."""

_NIBBLES = 0x0F0F0F0F


def _prmt(low: Value, high: Value, selector: Value | int) -> Value:
    """Each hexadecimal digit of `selector` picks one of the eight bytes."""
    return ptx.pure("prmt.b32 $0, $1, $2, $3;", I32, low, high, low.like(selector))


class _Codes:
    """Emits the reading of each vector's codes, from the values of `(codes, high, column, spec)`."""

    def __init__(self, builder: ir.IRBuilder, kinds: Any, values: Any) -> None:
        self.spec: CodeSpec = kinds[3].value
        self.is_shared, self.vec = spec_of(kinds[0]).vec == PIECE, _vec(kinds[0])
        self.column = Value(builder, values[2]).cast("trunc", I32)

        def words(index: int, bits: int) -> list[list[Value]]:
            vectors = Access(builder, kinds[index], values[index], 8 // bits).read()
            return [[word.cast("zext", I32) for word in vector] for vector in vectors]

        self.low = words(0, self.spec.bits)
        self.high = words(1, self.spec.high_bits) if self.spec.high_bits else None

    def nibbles(self, vector: int) -> Value:
        """The low four bits of each code, from the least significant up."""
        words = self.low[vector]
        if not self.is_shared:
            return words[0] >> ((self.column & 1) << 2) if self.vec == 1 else words[0]
        own = (self.column >> 1 & 3) * 0x11 + 0x40
        return _prmt(_prmt(words[0], words[1], own), _prmt(words[2], words[3], own), 0x5410)

    def bytes(self, vector: int) -> list[Byte]:
        if self.spec.bits == 8:
            return [(self.low[vector][i // 4], i % 4) for i in range(self.vec)]
        word = self.nibbles(vector)
        halves = [word & _NIBBLES, word >> 4 & _NIBBLES]
        if self.high:
            halves = [half | self._high_bits(self.high[vector], odd) for odd, half in enumerate(halves)]
        return [(halves[i % 2], i // 2) for i in range(self.vec)]

    def _high_bits(self, words: list[Value], odd: int) -> Value:
        """Those of the even codes or of the odd ones, each above the nibble of its own byte."""
        bits, word = self.spec.high_bits, words[0]
        if self.is_shared and bits == 1:
            word = word >> (self.column & 6) << 4 - odd
        elif self.is_shared:
            word = _prmt(word, words[1], (self.column >> 2 & 1) * 0x1111 + 0x6420)
            word = word >> ((self.column & 2) << 1) << 4 - 2 * odd
        else:  # A product copies them to every place, and what it carries falls between those that are kept.
            word = word >> (self.column * bits & 7) if self.vec * bits < 8 else word
            if bits == 1:
                word = (word >> odd & 0x55) * 0x410410
            else:
                word = (_prmt(word, word.like(0), 0x4140) >> 2 * odd & 0x330033) * 0x110
        return word & (2**bits - 1) * 0x10101010


def _vec(codes: Any) -> int:
    return min(spec_of(codes).vec, PIECE // 4)


@intrinsic
def load_values(typing: Any, codes: Any, high: Any, column: Any, spec: Any, bias: TileType) -> Typed:
    """For each code of the vectors from `column`, its level, or else itself plus `bias`. The whole warp must call it.

    `spec` is a Tag of a CodeSpec. A vector of a whole PIECE is shared by a quad, as the columns of an accumulator are.
    Setting the bits of `bias` is several times as fast as a conversion; were it a constant, that would take two
    instructions.
    """
    tile = TileType("float32", tile_of(codes).vectors, _vec(codes))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        read, vectors = _Codes(builder, signature.args, values), range(tile.vectors)
        if read.spec.levels:
            entry = _own_level(builder, read.spec.levels)
            indices = [word >> 4 * i for word in map(read.nibbles, vectors) for i in range(tile.vec)]
            return tile.pack([_looked_up(entry, index) for index in indices])
        bits, place = bias.unpack(builder, values[4])[0].bits_as(I32), 4 if read.spec.bits == 8 else 8
        rest = 0x7444 & ~(15 << place)
        found = [_prmt(word, bits, rest | byte << place) for vector in vectors for word, byte in read.bytes(vector)]
        return tile.pack([number.bits_as(F32) for number in found])

    return tile(codes, high, types.int64, spec, bias), emit


def _looked_up(own_level: Value, index: Value) -> Value:
    """Each thread holds one level, and a shuffle ignores all but the low bits of its index."""
    return ptx.convergent("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", F32, own_level, index)


def _own_level(builder: ir.IRBuilder, levels: tuple[float, ...]) -> Value:
    lane, entry = ptx.lane(builder) & 15, Value(builder, F32(0))
    for code, level in enumerate(levels):
        entry = lane.equals(code).choose(level, entry)
    return entry


@intrinsic
def load_codes(typing: Any, codes: Any, high: Any, column: Any, spec: Any, kind: Any) -> Typed:
    """The same codes as pairs for the tensor cores, with PAIR_BIASES or in BYTE_UNITS; or their levels, rounded.

    `kind` is a Tag of what has their `dtype`.
    """
    dtype = np.dtype(kind.value.dtype)
    tile = TileType(PAIRS[dtype], tile_of(codes).vectors, _vec(codes) // 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        read = _Codes(builder, signature.args, values)
        pairs = _level_pairs if read.spec.levels else _byte_pairs if read.spec.bits == 8 else _small_pairs
        return tile.pack([pair for vector in range(tile.vectors) for pair in pairs(read, vector, dtype)])

    return tile(codes, high, types.int64, spec, kind), emit


def _small_pairs(read: _Codes, vector: int, dtype: DType) -> list[Value]:
    """Each fits in the low byte of a number that counts in ones. Two come from one word, so not from neighbours."""
    found, base = read.bytes(vector), _twice(read.column, PAIR_BIASES[dtype], dtype)
    return [_prmt(found[i][0], base, 0x5050 | found[i + 2][1] << 8 | found[i][1]) for i in (0, 1, 4, 5)]


def _byte_pairs(read: _Codes, vector: int, dtype: DType) -> list[Value]:
    """A byte is a subnormal number as it stands, and one instruction scales and centres two."""
    unit, least = BYTE_UNITS[dtype], float(np.array(1, np.uint16).view(dtype))
    gain, shift = _twice(read.column, unit / least, dtype), _twice(read.column, -128 * unit, dtype)
    halves = [_prmt(word, word.like(0), selector) for word in read.low[vector] for selector in (0x4140, 0x4342)]
    return [ptx.pure(f"fma.rn.{formats.NAMES[dtype]}x2 $0, $1, $2, $3;", I32, half, gain, shift) for half in halves]


def _level_pairs(read: _Codes, vector: int, dtype: DType) -> list[Value]:
    builder, word = read.column.builder, read.nibbles(vector)
    table, own = shared_address(builder).cast("trunc", I32), ptx.lane(builder) * 4
    places = [table + _prmt(word, own, 0x6504 | byte << 4) for byte in range(4)]
    return [ptx.effect(builder, "ld.shared.b32 $0, [$1];", place, updated=[own.like(0)])[0] for place in places]


def _twice(model: Value, number: float, dtype: DType) -> Value:
    return model.like(np.full(2, number, dtype).view(np.uint32)[0])


@intrinsic
def like_codes(typing: Any, number: TileType, kind: Any) -> Typed:
    """A piece of 16 rows that all hold `number`. Could the assembler see that, it would copy it for each product."""
    dtype = np.dtype(kind.value.dtype)
    tile = TileType(PAIRS[dtype], 2, PIECE // QUAD // 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (pair,) = formats.encoded([*number.unpack(builder, values[0]), Value(builder, F32(0))], dtype, AMPERE)
        words = [_prmt(pair, pair, selector) for selector in (0x1010, 0x1054, 0x5410, 0x5454)]
        return tile.pack(words[:2] * 2 + words[2:] * 2)

    return tile(number, kind), emit


@intrinsic
def in_code_order(typing: Any, pairs: TileType, spec: Any) -> Typed:
    """Vectors of eight numbers, in the order in which `load_codes` gives their codes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if spec.value.levels or spec.value.bits == 8:
            return values[0]
        words = pairs.unpack(builder, values[0])
        return pairs.pack([_prmt(*two, half) for two in zip(words[::2], words[1::2]) for half in (0x5410, 0x7632)])

    return pairs(pairs, spec), emit


@intrinsic
def fill_level_table(typing: Any, warp: Any, warps: Any, spec: Any, kind: Any) -> Typed:
    """One of 16 or fewer warps' share of the LEVEL_TABLE_BYTES at the start of shared memory, for `load_codes`.

    It has the two levels of each byte, once for each thread of a warp, in that thread's own bank.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        own, start = _own_level(builder, spec.value.levels), shared_address(builder).cast("trunc", I32)
        first, step = (Value(builder, value).cast("trunc", I32) for value in values[:2])
        with cgutils.for_range_slice(builder, first.raw, I32(16), step.raw, I32) as (raw, _):
            odd = Value(builder, raw)
            upper, place = _looked_up(own, odd), start + ptx.lane(builder) * 4 + (odd << 12)
            for even, level in enumerate(spec.value.levels):
                (pair,) = formats.encoded([own.like(level), upper], np.dtype(kind.value.dtype), AMPERE)
                ptx.effect(builder, "st.shared.b32 [$0], $1;", place + (even << 8), pair)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, spec, kind), emit


@intrinsic
def load_stored(typing: Any, cursor: Any) -> Typed:
    """Registers that `widened` makes numbers of. Until then nothing waits for the load."""
    spec = spec_of(cursor)
    nbytes = np.dtype(spec.dtype).itemsize * spec.vec
    tile = TileType("uint16" if nbytes < 4 else "uint32", tile_of(cursor).vectors, max(nbytes // 4, 1))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return tile.pack([word for vector in Access(builder, cursor, values[0]).read_registers() for word in vector])

    return tile(cursor), emit


@intrinsic
def widened(typing: Any, stored: TileType, spec: Any) -> Typed:
    """As float32. `spec` is a Tag of the AccessSpec that they were loaded in."""
    dtype, tile = np.dtype(spec.value.dtype), TileType("float32", stored.vectors, spec.value.vec)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [formats.unpacked(words, dtype)[: tile.vec] for words in stored.unpack_vectors(builder, values[0])]
        same = lambda real, _: real  # noqa: E731
        return tile.pack([convert(x, dtype, FLOAT32, formats.widen, same) for vector in vectors for x in vector])

    return tile(stored, spec), emit
