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
from nkern.cpu.vector import VectorType, splat
from nkern.dtypes import INT64
from nkern.jit.lowering import Typed, field, field_type, nothing
from nkern.jit.values import I8, I32, I64, VOID, Value, call, convert, scalar_type


class _Access:
    """Emits the reading or writing of one Vector's worth of stored elements."""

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

    def read(self) -> Value:
        access, builder = self.form.access, self.builder
        if access == "broadcast":
            return self._repeat_first()
        if access == "repeated":
            last = self.column + (self.form.lanes - 1)
            return self._either((self.column / self.repeat).equals(last / self.repeat), self._repeat_first)
        if access == "strided":
            return self._gather()
        pointer = self._pointer(self.column, self.vector)
        if not host.HAS_MASKS:
            return self._either(self.left >= self.form.lanes, lambda: Value(builder, builder.load(pointer, align=1)))
        zeros = Value(builder, ir.Constant(self.vector, None))
        arguments = [pointer, I32(1), self._mask(), zeros.raw]
        return zeros.new(call(builder, f"llvm.masked.load.{zeros.suffix}.p0", self.vector, arguments))

    def write(self, stored: Value) -> None:
        access, builder = self.form.access, self.builder
        pointer = self._pointer(self.column, self.vector)
        if access == "broadcast":
            builder.store(builder.extract_element(stored.raw, I32(0)), self._pointer(self.column), align=1)
        elif access == "strided":
            self._scatter(stored)
        elif host.HAS_MASKS:
            call(builder, f"llvm.masked.store.{stored.suffix}.p0", VOID, [stored.raw, pointer, I32(1), self._mask()])
        else:
            with builder.if_else((self.left >= self.form.lanes).raw, likely=True) as (whole, ragged):
                with whole:
                    builder.store(stored.raw, pointer, align=1)
                with ragged:
                    self._scatter(stored)

    def first(self) -> Value:
        return Value(self.builder, self.builder.load(self._pointer(self.column), align=1))

    def _pointer(self, column: Value, pointee: ir.Type | None = None) -> Any:
        index = column / self.repeat if self.form.access == "repeated" else column
        return self.builder.inttoptr((self.address + index * self.step).raw, (pointee or self.element).as_pointer())

    def _count(self) -> Value:
        return (self.left < self.form.lanes).choose(self.left, self.form.lanes)

    def _mask(self) -> Any:
        bits = (self.left.like(1) << self._count()) - 1
        return self.builder.bitcast(bits.cast("trunc", ir.IntType(self.form.lanes)).raw, _bools(self.form.lanes))

    def _repeat_first(self) -> Value:
        return splat(self.first(), self.form.lanes)

    def _either(self, quick: Value, read_quickly: Callable[[], Value]) -> Value:
        result = cgutils.alloca_once(self.builder, self.vector)
        with self.builder.if_else(quick.raw, likely=True) as (usual, otherwise):
            with usual:
                self.builder.store(read_quickly().raw, result)
            with otherwise:
                self.builder.store(self._gather().raw, result)
        return Value(self.builder, self.builder.load(result))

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


def _bools(lanes: int) -> ir.Type:
    return ir.VectorType(ir.IntType(1), lanes)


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
        left, lanes = Value(builder, values[0]), vector.lanes
        left = (left < lanes).choose(left, lanes)
        if host.HAS_MASKS:  # The same expression as a load's mask, so that it is computed once.
            bits = ((left.like(1) << left) - 1).cast("trunc", ir.IntType(lanes))
            mask = left.new(builder.bitcast(bits.raw, _bools(lanes)))
        else:
            mask = splat(left.cast("trunc", I32), lanes) > left.new(ir.VectorType(I32, lanes)(list(range(lanes))))
        return mask.choose(Value(builder, values[1]), splat(Value(builder, values[2]), lanes)).raw

    return vector(types.int64, vector, vector.scalar), emit


@intrinsic
def prefetch(typing: Any, line: Any, j: Any) -> Typed:
    """Start fetching the next row at column `j`: memory is otherwise idle while a row is worked on from cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = _Access(builder, line, *values)
        next_row = access.address + Value(builder, builder.extract_value(field(builder, line, values[0], "jumps"), 0))
        for offset in range(0, access.form.lanes * access.dtype.itemsize, 64):
            pointer = builder.inttoptr((next_row + access.column * access.step + offset).raw, I8.as_pointer())
            call(builder, "llvm.prefetch.p0", VOID, [pointer, I32(0), I32(2), I32(1)])
        return context.get_dummy_value()

    useful = line != types.none and _form(line).access == "contiguous"
    return types.none(line, types.int64), emit if useful else nothing


@intrinsic
def reals_at(typing: Any, address: Any, model: Any) -> Typed:
    """A pointer to scalars of `model`'s type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(model)(types.int64, model), emit
