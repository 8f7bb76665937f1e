"""Loads and stores of a Tile at a Cursor: one instruction, of up to 16 bytes, for each vector."""

import copy
import functools
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cuda.extending import intrinsic

from nkern.core.dtypes import INT64, INTEGERS, DType
from nkern.cuda.params.hardware import PAIRS, VECTOR_BYTES
from nkern.cuda.params.views import PIECE_BYTES, AccessSpec
from nkern.cuda.primitives import formats, ptx
from nkern.cuda.primitives.tile import TileType, spread
from nkern.jit.lowering import Typed, field, field_type, nothing
from nkern.jit.values import I16, I32, I64, Value, convert

_LOADS = {
    "data": "ld.global",
    "reused": "ld.global.nc",
    "once": "ld.global.L1::no_allocate",
    "ahead": "ld.global.L2::256B",
    "shared": "ld.shared",
}
_STORES = {"data": "st.global", "reused": "st.global", "shared": "st.shared"}


class Access:
    """Emits the reading or writing of each vector's words. `share` numbers are stored in each element."""

    def __init__(self, builder: ir.IRBuilder, kind: Any, cursor: Any, share: int = 1) -> None:
        self.builder = builder
        self.spec, self.tile = spec_of(kind), tile_of(kind)
        self.dtype = np.dtype(self.spec.dtype)
        addresses, self.masks = (
            field_type(kind, name).unpack(builder, field(builder, kind, cursor, name), self.tile.vectors)
            for name in ("address", "mask")
        )
        self.addresses = (
            [address.cast("trunc", I32) for address in addresses] if self.spec.space == "shared" else addresses
        )
        self._size_words(share)

    def part(self, vec: int, addresses: list[Value], masks: list[Value]) -> "Access":
        """Of other vectors in the same memory."""
        part = copy.copy(self)
        part.spec, part.addresses, part.masks = self.spec._replace(vec=vec), addresses, masks
        part._size_words(1)
        return part

    def _size_words(self, share: int) -> None:
        self.count = 1 if self.spec.uniform else max(self.spec.vec // share, 1)
        self.word = formats.word_type(self.dtype, self.count)
        self.register = self.word if self.word.width > 8 else I16  # There are no 8-bit registers.
        self.piece = min(self.count * self.dtype.itemsize, VECTOR_BYTES) * 8 // self.word.width
        self.suffix = f"{f'.v{self.piece}' if self.piece > 1 else ''}.b{self.word.width}"

    def read(self) -> list[list[Value]]:
        """The words of each vector."""
        if self.spec.skewed and self.count > 1:
            return [self._read_skewed(address, mask) for address, mask in zip(self.addresses, self.masks)]
        return [[word.cast("trunc", self.word) for word in vector] for vector in self.read_registers()]

    def _read_skewed(self, address: Value, mask: Value) -> list[Value]:
        """Read the aligned pieces that a vector lies in, and shift their words down.

        A weight is read whatever the mask: the assembler would start all predicated loads at once, and spill.
        """
        ahead, nbytes = self.addresses[0] & PIECE_BYTES - 1, self.count * self.dtype.itemsize
        starts = [address - ahead + offset for offset in range(0, nbytes + PIECE_BYTES, PIECE_BYTES)]
        masks = [mask.like(1) if self.spec.space == "reused" else mask] * len(starts)
        pieces = self.part(PIECE_BYTES // self.dtype.itemsize, starts, masks).read_registers()
        distance = ahead.cast("trunc", I32)
        words = [(distance >= 4).choose(far, near) for near, far in pairwise(chain(*pieces))]
        if self.dtype.itemsize < 4:
            words = [ptx.pure("shf.r.wrap.b32 $0, $1, $2, $3;", I32, *pair, distance << 3) for pair in pairwise(words)]
        return [mask.choose(word, 0) for word in words[: nbytes // 4]]

    def read_registers(self) -> list[list[Value]]:
        n, zeros = self.piece, [Value(self.builder, self.register(0))] * self.piece
        text = f"{_LOADS[self.spec.space]}{self.suffix} {ptx.registers(0, n)}, [${n}];"
        offsets = range(0, self.count * self.dtype.itemsize, VECTOR_BYTES)
        return [
            [
                word
                for offset in offsets
                for word in ptx.effect(self.builder, text, address + offset, updated=zeros, when=mask)
            ]
            for address, mask in zip(self.addresses, self.masks)
        ]

    def write(self, vectors: list[list[Value]]) -> None:
        n = self.piece
        text = f"{_STORES[self.spec.space]}{self.suffix} [$0], {ptx.registers(1, n)};"
        for address, mask, words in zip(self.addresses, self.masks, vectors):
            for first in range(0, len(words), n):
                piece = [word.cast("zext", self.register) for word in words[first : first + n]]
                ptx.effect(self.builder, text, address + first // n * VECTOR_BYTES, *piece, when=mask)

    def read_as(self, dtype: DType) -> list[list[Value]]:
        """The elements of each vector, cast."""
        narrow = functools.partial(formats.narrow, capability=self.spec.capability)
        vectors = [formats.unpacked(words, self.dtype) for words in self.read()]
        return [[convert(item, self.dtype, dtype, formats.widen, narrow) for item in vector] for vector in vectors]

    def read_elements(self, dtype: DType) -> list[Value]:
        """A Tile's worth, cast."""
        return [element for vector in self.read_as(dtype) for element in self.whole(vector)]

    def read_numbers(self) -> list[Value]:
        """A Tile's."""
        if self.dtype in INTEGERS and self.spec.arithmetic in ("float32", "float64"):
            return self.read_elements(np.dtype(self.spec.arithmetic))
        vectors = self.read()
        if self.spec.arithmetic not in PAIRS.values():
            vectors = [self.whole(formats.decoded(words, self.dtype)) for words in vectors]
        return [number for vector in vectors for number in vector]

    def write_numbers(self, numbers: list[Value]) -> None:
        self.write([formats.encoded(vector, self.dtype, self.spec.capability) for vector in self._vectors(numbers)])

    def write_elements(self, elements: list[Value]) -> None:
        self.write([formats.packed(vector, self.dtype) for vector in self._vectors(elements)])

    def _vectors(self, items: list[Value]) -> list[list[Value]]:
        return [items[first : first + self.count] for first in range(0, len(items), self.spec.vec)]

    def whole(self, vector: list[Value]) -> list[Value]:
        return vector * (self.spec.vec // self.count)


def spec_of(cursor: Any) -> AccessSpec:
    return field_type(cursor, "spec").value


def tile_of(cursor: Any) -> TileType:
    vectors = max(field_type(cursor, name).vectors for name in ("address", "mask"))
    spec = spec_of(cursor)
    return TileType(spec.arithmetic, vectors, spec.vec // 2 if spec.arithmetic in PAIRS.values() else spec.vec)


def _parts(builder: ir.IRBuilder, kind: Any, cursor: Any) -> list[tuple[Access, Sequence[int]]]:
    """The accesses that move a Tile, each with the places of its numbers there."""
    access = Access(builder, kind, cursor)
    spec, addresses, masks, places = access.spec, access.addresses, access.masks, range(access.tile.array.count)
    if spec.run > 1:
        runs = access.part(spec.run, addresses[: -1 : spec.run], masks[: -1 : spec.run])
        return [(runs, places[:-1]), (access.part(1, addresses[-1:], masks[-1:]), places[-1:])]
    if spec.height:
        pitch = Value(builder, field(builder, kind, cursor, "pitch"))
        tops, masks = addresses[:: spec.height], masks[:: spec.height]
        return [
            (access.part(spec.height, [top + pitch * i for top in tops], masks), places[i :: spec.vec])
            for i in range(spec.vec)
        ]
    return [(access, places)]


def _gathered(parts: list[tuple[Access, Sequence[int]]], read: Callable[[Access], list[Value]]) -> list[Value]:
    found = {place: item for part, places in parts for place, item in zip(places, read(part))}
    return [found[place] for place in sorted(found)]


def emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    return tile_of(kind).pack(_gathered(_parts(builder, kind, values[0]), Access.read_numbers))


@intrinsic
def load(typing: Any, cursor: Any) -> Typed:
    return tile_of(cursor)(cursor), emit_load


@intrinsic
def load_or(typing: Any, cursor: Any, default: Any) -> Typed:
    """`load`, or `default` for an absent operand."""
    if cursor == types.none:
        return types.unliteral(default)(cursor, types.unliteral(default)), lambda *call: call[3][1]
    return tile_of(cursor)(cursor, default), emit_load


@intrinsic
def load_index(typing: Any, cursor: Any) -> Typed:
    """The first element of each vector of integers."""
    tile = TileType("int64", tile_of(cursor).vectors)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return tile.pack([vector[0] for vector in Access(builder, cursor, values[0]).read_as(INT64)])

    return tile(cursor), emit


@intrinsic
def store_index(typing: Any, cursor: Any, tile: Any) -> Typed:
    """Write an integer to each vector of one element."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, cursor, values[0])
        access.write([[index.cast("trunc", access.word)] for index in tile.unpack(builder, values[1])])
        return context.get_dummy_value()

    return types.none(cursor, tile), emit


@intrinsic
def zeros(typing: Any, cursor: Any) -> Typed:
    """Zeros, in the shape of what `cursor` loads."""
    tile = tile_of(cursor)
    return tile(cursor), lambda *_: ir.Constant(tile.array, None)


@intrinsic
def store(typing: Any, cursor: Any, tile: Any) -> Typed:
    """Round and write `tile`, unless the operand is absent."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = spread(context, builder, values[1], tile, tile_of(cursor))
        for part, places in _parts(builder, cursor, values[0]):
            part.write_numbers([numbers[place] for place in places])
        return context.get_dummy_value()

    return types.none(cursor, tile), nothing if cursor == types.none else emit


def _half_of(cursor: Any) -> TileType:
    tile = tile_of(cursor)
    return TileType(tile.dtype, tile.vectors, tile.vec // 2) if spec_of(cursor).interleaved else tile


def _partners(builder: ir.IRBuilder, kind: Any, cursor: Any) -> Access:
    access, pitch = Access(builder, kind, cursor), Value(builder, field(builder, kind, cursor, "pitch"))
    access.addresses = [address + pitch for address in access.addresses]
    return access


@intrinsic
def load_pairs(typing: Any, cursor: Any) -> Typed:
    """Of a paired operand: a Tile of the first numbers, and one of the second."""
    half = _half_of(cursor)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = Access(builder, cursor, values[0]).read_numbers()
        if spec_of(cursor).interleaved:
            halves = numbers[::2], numbers[1::2]
        else:
            halves = numbers, _partners(builder, cursor, values[0]).read_numbers()
        return context.make_tuple(builder, signature.return_type, list(map(half.pack, halves)))

    return types.UniTuple(half, 2)(cursor), emit


@intrinsic
def store_pairs(typing: Any, cursor: Any, first: Any, second: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = (spread(context, builder, *tile, _half_of(cursor)) for tile in zip(values[1:], (first, second)))
        if spec_of(cursor).interleaved:
            Access(builder, cursor, values[0]).write_numbers([number for pair in zip(a, b) for number in pair])
        else:
            Access(builder, cursor, values[0]).write_numbers(a)
            _partners(builder, cursor, values[0]).write_numbers(b)
        return context.get_dummy_value()

    return types.none(cursor, first, second), emit


@intrinsic
def move(typing: Any, source: Any, target: Any) -> Typed:
    """Copy a Tile's worth of elements between any two dtypes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old, new = Access(builder, source, values[0]), Access(builder, target, values[1])
        if (old.dtype, old.count) == (new.dtype, new.count) and not (old.spec.height or new.spec.height):
            new.write(old.read())
        else:
            elements = _gathered(_parts(builder, source, values[0]), lambda part: part.read_elements(new.dtype))
            for part, places in _parts(builder, target, values[1]):
                part.write_elements([elements[place] for place in places])
        return context.get_dummy_value()

    return types.none(source, target), emit


@intrinsic
def rounded(typing: Any, tile: Any, cursor: Any) -> Typed:
    """`tile` as it would be after a store to `cursor` and a load."""
    dtype, capability = np.dtype(spec_of(cursor).dtype), spec_of(cursor).capability

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = tile.unpack(builder, values[0])
        pairs = (formats.encoded(numbers[i : i + 2], dtype, capability) for i in range(0, len(numbers), 2))
        return tile.pack([number for words in pairs for number in formats.decoded(words, dtype)])

    return tile(tile, cursor), emit


@intrinsic
def regrouped(typing: Any, tile: Any, cursor: Any) -> Typed:
    """The numbers of `tile`, in the vectors that `cursor` has."""
    assert tile_of(cursor).array == tile.array
    return tile_of(cursor)(tile, cursor), lambda context, builder, _, values: values[0]


def _fact(of: Callable[[AccessSpec], int]) -> Any:
    """A primitive that reads an integer off an AccessSpec when compiling."""
    return intrinsic(lambda typing, spec: (types.int64(spec), lambda *_: I64(int(of(spec.value)))))


itemsize = _fact(lambda spec: np.dtype(spec.dtype).itemsize)
vector_bytes = _fact(lambda spec: np.dtype(spec.dtype).itemsize * spec.vec)
is_data = _fact(lambda spec: spec.space == "data")
is_shared = _fact(lambda spec: spec.space == "shared")
