"""Loads and stores of a Vector at column `j` of a Line, whatever its dtype, stride and alignment."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nkern.core.dtypes import INT64
from nkern.cpu.params.host import BYTES_AHEAD
from nkern.cpu.primitives.access import Access, lanes_before, spec_of
from nkern.cpu.primitives.formats import narrow, widen
from nkern.cpu.primitives.vector import VectorType, regrouped, shuffled, splat
from nkern.jit.lowering import Typed, field, nothing
from nkern.jit.values import F32, I8, I32, I64, VOID, Value, call, convert, either

LINE_BYTES = 64


def _vector_of(line: Any) -> VectorType:
    spec = spec_of(line)
    return VectorType(spec.arithmetic, spec.lanes // 2 if spec.words else spec.lanes)


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    access = Access(builder, signature.args[0], *values[:2])
    if access.spec.words:
        return regrouped(access.read(), F32).raw
    real = np.dtype(access.spec.arithmetic)
    return access.read(lambda stored: convert(stored, access.dtype, real, widen, narrow)).raw


@intrinsic
def load(typing: Any, line: Any, j: Any) -> Typed:
    return _vector_of(line)(line, types.int64), _emit_load


@intrinsic
def load_or(typing: Any, line: Any, j: Any, default: Any) -> Typed:
    """`load`, or `default` for an absent operand."""
    if line == types.none:
        return types.unliteral(default)(line, types.int64, types.unliteral(default)), lambda *call: call[3][2]
    return _vector_of(line)(line, types.int64, default), _emit_load


@intrinsic
def load_index(typing: Any, line: Any) -> Typed:
    """The first element of a Line of integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, line, values[0], I64(0))
        return convert(access.first(), access.dtype, INT64, widen, narrow).raw

    return types.int64(line), emit


@intrinsic
def store(typing: Any, line: Any, j: Any, vector: Any) -> Typed:
    """Round and write `vector`, unless the operand is absent. An operand of one element a row takes lane 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, line, *values[:2])
        if vector == _vector_of(line):
            real = Value(builder, values[2])
        else:
            scalar = context.cast(builder, values[2], vector, _vector_of(line).scalar)
            real = splat(Value(builder, scalar), access.spec.lanes)
        access.write(convert(real, np.dtype(access.spec.arithmetic), access.dtype, widen, narrow))
        return context.get_dummy_value()

    return types.none(line, types.int64, vector), nothing if line == types.none else emit


def _partners(builder: ir.IRBuilder, kind: Any, line: Any, column: Any) -> Access:
    access = Access(builder, kind, line, column)
    access.address += Value(builder, field(builder, kind, line, "pitch"))
    return access


@intrinsic
def load_pairs(typing: Any, line: Any, j: Any) -> Typed:
    """Of a paired operand: a Vector of the first numbers, and one of the second."""
    spec, dtype = spec_of(line), np.dtype(spec_of(line).dtype)
    half = VectorType(spec.arithmetic, spec.lanes // 2 if spec.interleaved else spec.lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = Access(builder, line, *values).read()
        if spec.interleaved:
            halves = [shuffled(stored, stored, range(first, spec.lanes, 2)) for first in (0, 1)]
        else:
            halves = [stored, _partners(builder, line, *values).read()]
        return context.make_tuple(builder, signature.return_type, [widen(each, dtype).raw for each in halves])

    return types.UniTuple(half, 2)(line, types.int64), emit


@intrinsic
def store_pairs(typing: Any, line: Any, j: Any, first: Any, second: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access, lanes = Access(builder, line, *values[:2]), first.lanes
        a, b = (narrow(Value(builder, vector), access.dtype) for vector in values[2:])
        if access.spec.interleaved:
            access.write(shuffled(a, b, [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]))
        else:
            access.write(a)
            _partners(builder, line, *values[:2]).write(b)
        return context.get_dummy_value()

    return types.none(line, types.int64, first, second), emit


@intrinsic
def move(typing: Any, source: Any, target: Any, j: Any) -> Typed:
    """Copy a Vector's worth of elements between any two dtypes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old, new = Access(builder, source, values[0], values[2]), Access(builder, target, values[1], values[2])
        new.write(convert(old.read(), old.dtype, new.dtype, widen, narrow))
        return context.get_dummy_value()

    return types.none(source, target, types.int64), emit


@intrinsic
def rounded(typing: Any, vector: Any, line: Any) -> Typed:
    """`vector` as it would be after a store to `line` and a load."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        dtype = np.dtype(spec_of(line).dtype)
        return widen(narrow(Value(builder, values[0]), dtype), dtype).raw

    return vector(vector, line), emit


@intrinsic
def first_lanes(typing: Any, count: Any, vector: Any, fill: Any) -> Typed:
    """`vector`, with `fill` in the lanes from `count` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, whole, filler = (Value(builder, value) for value in values)

        def ragged() -> Value:
            return lanes_before(left, vector.lanes).choose(whole, splat(filler, vector.lanes))

        return either(left >= vector.lanes, lambda: whole, ragged).raw

    return vector(types.int64, vector, vector.scalar), emit


@intrinsic
def lanes_between(typing: Any, start: Any, stop: Any, vector: Any, fill: Any) -> Typed:
    """`vector`, with `fill` in the lanes before `start` and from `stop` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        *ends, whole, filler = (Value(builder, value) for value in values)
        ends = [(end < 0).choose(0, (end > vector.lanes).choose(vector.lanes, end)) for end in ends]
        early, inside = (lanes_before(end, vector.lanes) for end in ends)
        filler = splat(filler, vector.lanes)
        return early.choose(filler, inside.choose(whole, filler)).raw

    return vector(types.int64, types.int64, vector, vector.scalar), emit


def _emit_fetch(context: Any, builder: Any, signature: Any, values: Any, locality: int = 2) -> Any:
    address = builder.inttoptr(values[0], I8.as_pointer())
    call(builder, "llvm.prefetch.p0", VOID, [address, I32(0), I32(locality), I32(1)])
    return context.get_dummy_value()


@intrinsic
def fetch(typing: Any, address: Any) -> Typed:
    """Start bringing the line at `address` into the cache. Any address will do."""
    return types.none(types.int64), _emit_fetch


@intrinsic
def fetch_near(typing: Any, address: Any) -> Typed:
    """The same, as far as the first level. On Zen 5, a stream that is read at once comes a sixth faster this way."""
    return types.none(types.int64), partial(_emit_fetch, locality=3)


def _fetching(line: Any, locality: int, distance: Callable[[Access, Any], Value | int]) -> Typed:
    """Of a Vector's worth, at a distance from its column."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, line, *values)
        first = access.address + access.column * access.step + distance(access, values[0])
        for offset in range(0, access.nbytes, LINE_BYTES):
            _emit_fetch(context, builder, None, [(first + offset).raw], locality)
        return context.get_dummy_value()

    useful = line != types.none and spec_of(line).access == "contiguous"
    return types.none(line, types.int64), emit if useful else nothing


@intrinsic
def prefetch(typing: Any, line: Any, j: Any) -> Typed:
    """Start fetching the next row at column `j`: memory is otherwise idle while a row is worked on from cache."""

    def to_next_row(access: Access, given: Any) -> Value | int:
        jump = access.builder.extract_value(field(access.builder, line, given, "jumps"), 0)
        return access.nbytes if access.spec.across else Value(access.builder, jump)

    return _fetching(line, 2, to_next_row)


@intrinsic
def prefetch_along(typing: Any, line: Any, j: Any) -> Typed:
    """The same further along this row. The processor's own fetching falls behind a loop with much arithmetic."""
    return _fetching(line, 3, lambda access, given: BYTES_AHEAD)


@intrinsic
def reals_at(typing: Any, address: Any, model: Any) -> Typed:
    """A pointer to scalars of `model`'s type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(model)(types.int64, model), emit
