"""Loads and stores of a Vector at column `j` of a Line, whatever its dtype, stride and alignment."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nkern.cpu import host
from nkern.cpu.formats import narrow, widen
from nkern.cpu.records import Form
from nkern.cpu.vector import VectorType, shuffled, splat
from nkern.dtypes import INT64
from nkern.jit.lowering import Typed, field, field_type, nothing
from nkern.jit.values import I8, I32, I64, VOID, Value, call, convert, scalar_type


class _Access:
    """Emits the reading or writing of one Vector's worth of stored elements.

    Only a row's ragged end is masked: with masks throughout, arrays beyond the cache stream at half the speed.
    """

    def __init__(self, builder: ir.IRBuilder, kind: Any, line: Any, column: Any) -> None:
        self.builder = builder
        self.form = _form(kind)
        self.dtype = np.dtype(self.form.dtype)
        self.element = scalar_type(self.dtype)
        self.vector = ir.VectorType(self.element, self.form.lanes)
        self.address, self.step, self.repeat, stop = (
            Value(builder, field(builder, kind, line, name)) for name in ("address", "step", "repeat", "stop")
        )
        self.column = Value(builder, column)
        self.left = stop - self.column
        self.whole = self.left >= self.form.lanes

    def read(self) -> Value:
        access = self.form.access
        if access == "broadcast":
            return splat(self.first(), self.form.lanes)
        if access == "repeated":
            return self._read_runs()
        if access == "strided":
            return self._gather()
        return self._read_whole() if self.form.padded else _either(self.whole, self._read_whole, self._read_ragged)

    def write(self, stored: Value) -> None:
        access, builder = self.form.access, self.builder
        if access == "broadcast":
            builder.store(builder.extract_element(stored.raw, I32(0)), self._pointer(self.column), align=1)
        elif access == "strided":
            self._scatter(stored)
        elif self.form.padded:
            self._write_whole(stored)
        else:
            with builder.if_else(self.whole.raw, likely=True) as (whole, ragged):
                with whole:
                    self._write_whole(stored)
                with ragged:
                    self._write_ragged(stored)

    def _read_whole(self) -> Value:
        return Value(self.builder, self.builder.load(self._pointer(self.column, self.vector), align=1))

    def _write_whole(self, stored: Value) -> None:
        self.builder.store(stored.raw, self._pointer(self.column, self.vector), align=1)

    def _read_ragged(self) -> Value:
        if not host.HAS_MASKS:
            return self._gather()
        zeros = Value(self.builder, ir.Constant(self.vector, None))
        arguments = [self._pointer(self.column, self.vector), I32(1), self._mask(), zeros.raw]
        return zeros.new(call(self.builder, f"llvm.masked.load.{zeros.suffix}.p0", self.vector, arguments))

    def _write_ragged(self, stored: Value) -> None:
        if host.HAS_MASKS:
            arguments = [stored.raw, self._pointer(self.column, self.vector), I32(1), self._mask()]
            call(self.builder, f"llvm.masked.store.{stored.suffix}.p0", VOID, arguments)
        else:
            self._scatter(stored)

    def first(self) -> Value:
        return self._element(self.column)

    def _element(self, index: Value) -> Value:
        return Value(self.builder, self.builder.load(self._pointer(index), align=1))

    def _pointer(self, index: Value, pointee: ir.Type | None = None) -> Any:
        return self.builder.inttoptr((self.address + index * self.step).raw, (pointee or self.element).as_pointer())

    def _count(self) -> Value:
        return (self.left < self.form.lanes).choose(self.left, self.form.lanes)

    def _mask(self) -> Any:
        return _lanes_before(self.left, self.form.lanes).raw

    def _read_runs(self) -> Value:
        """Fill the lanes with the first element, and then each later run of lanes with its own."""
        builder, lanes, index = self.builder, self.form.lanes, self.column / self.repeat
        result = cgutils.alloca_once_value(builder, splat(self._element(index), lanes).raw)
        second_run = (index + 1) * self.repeat - self.column
        with cgutils.for_range_slice(builder, second_run.raw, self._count().raw, self.repeat.raw) as (lane, run):
            later = splat(self._element(index + 1 + index.new(run)), lanes)
            earlier = _lanes_before(index.new(lane), lanes)
            builder.store(earlier.choose(later.new(builder.load(result)), later).raw, result)
        return Value(builder, builder.load(result))

    def _gather(self) -> Value:
        builder = self.builder
        lanes = self._lane_by_lane(
            ir.Constant(self.vector, None), lambda lane, place: builder.store(builder.load(place, align=1), lane)
        )
        return Value(builder, builder.load(lanes))

    def _scatter(self, stored: Value) -> None:
        builder = self.builder
        self._lane_by_lane(stored.raw, lambda lane, place: builder.store(builder.load(lane), place, align=1))

    def _lane_by_lane(self, start: Any, move: Callable[[Any, Any], Any]) -> Any:
        """Put `start` on the stack, and call `move` with each valid lane's pointer there and in the Line."""
        builder = self.builder
        lanes = cgutils.alloca_once(builder, self.vector)
        builder.store(start, lanes)
        with cgutils.for_range(builder, self._count().raw) as loop:
            lane = builder.gep(builder.bitcast(lanes, self.element.as_pointer()), [loop.index])
            move(lane, self._pointer(self.column + Value(builder, loop.index)))
        return lanes


def _either(usual: Value, quickly: Callable[[], Value], carefully: Callable[[], Value]) -> Value:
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


def _lanes_before(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes, which are fewer than all."""
    return splat(count.cast("trunc", I32), lanes) > count.new(ir.VectorType(I32, lanes)(list(range(lanes))))


def _form(line: Any) -> Form:
    return field_type(line, "form").value


def _vector_of(line: Any) -> VectorType:
    return VectorType(_form(line).arithmetic, _form(line).lanes)


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    access = _Access(builder, signature.args[0], *values[:2])
    return widen(access.read(), access.dtype).raw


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
def load_nibbles(typing: Any, line: Any, j: Any) -> Typed:
    """The bytes from `j` on, split into twice as many lanes, low half first. Only a lane's low four bits count."""
    lanes = 2 * _form(line).lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed = _Access(builder, line, *values).read()
        words = packed.new(builder.bitcast(packed.raw, ir.VectorType(I32, lanes // 8)))
        shifts = words.new(ir.VectorType(I32, lanes)([lane % 8 * 4 for lane in range(lanes)]))
        return (shuffled(words, words, [lane // 8 for lane in range(lanes)]) >> shifts).raw

    return VectorType("int32", lanes)(line, types.int64), emit


@intrinsic
def load_index(typing: Any, line: Any) -> Typed:
    """The first element of a Line of integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = _Access(builder, line, values[0], I64(0))
        return convert(access.first(), access.dtype, INT64, widen, narrow).raw

    return types.int64(line), emit


@intrinsic
def store(typing: Any, line: Any, j: Any, vector: Any) -> Typed:
    """Round and write `vector`, unless the operand is absent. An operand of one element a row takes lane 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = _Access(builder, line, *values[:2])
        if vector == _vector_of(line):
            real = Value(builder, values[2])
        else:
            scalar = context.cast(builder, values[2], vector, _vector_of(line).scalar)
            real = splat(Value(builder, scalar), access.form.lanes)
        access.write(narrow(real, access.dtype))
        return context.get_dummy_value()

    return types.none(line, types.int64, vector), nothing if line == types.none else emit


@intrinsic
def move(typing: Any, source: Any, target: Any, j: Any) -> Typed:
    """Copy a Vector's worth of elements between any two dtypes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old, new = _Access(builder, source, values[0], values[2]), _Access(builder, target, values[1], values[2])
        new.write(convert(old.read(), old.dtype, new.dtype, widen, narrow))
        return context.get_dummy_value()

    return types.none(source, target, types.int64), emit


@intrinsic
def rounded(typing: Any, vector: Any, line: Any) -> Typed:
    """`vector` as it would be after a store to `line` and a load."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        dtype = np.dtype(_form(line).dtype)
        return widen(narrow(Value(builder, values[0]), dtype), dtype).raw

    return vector(vector, line), emit


@intrinsic
def first_lanes(typing: Any, count: Any, vector: Any, fill: Any) -> Typed:
    """`vector`, with `fill` in the lanes from `count` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, whole, filler = (Value(builder, value) for value in values)

        def ragged() -> Value:
            return _lanes_before(left, vector.lanes).choose(whole, splat(filler, vector.lanes))

        return _either(left >= vector.lanes, lambda: whole, ragged).raw

    return vector(types.int64, vector, vector.scalar), emit


def _emit_fetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    call(builder, "llvm.prefetch.p0", VOID, [builder.inttoptr(values[0], I8.as_pointer()), I32(0), I32(2), I32(1)])
    return context.get_dummy_value()


@intrinsic
def fetch(typing: Any, address: Any) -> Typed:
    """Start bringing the line at `address` into the cache. Any address will do."""
    return types.none(types.int64), _emit_fetch


@intrinsic
def prefetch(typing: Any, line: Any, j: Any) -> Typed:
    """Start fetching the next row at column `j`: memory is otherwise idle while a row is worked on from cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = _Access(builder, line, *values)
        next_row = access.address + Value(builder, builder.extract_value(field(builder, line, values[0], "jumps"), 0))
        for offset in range(0, access.form.lanes * access.dtype.itemsize, 64):
            _emit_fetch(context, builder, None, [(next_row + access.column * access.step + offset).raw])
        return context.get_dummy_value()

    useful = line != types.none and _form(line).access == "contiguous"
    return types.none(line, types.int64), emit if useful else nothing


@intrinsic
def reals_at(typing: Any, address: Any, model: Any) -> Typed:
    """A pointer to scalars of `model`'s type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(model)(types.int64, model), emit
