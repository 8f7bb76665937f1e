"""The instructions that move one Vector to or from a Line: whole, ragged or strided."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from nkern.cpu.params import host
from nkern.cpu.params.rows import AccessSpec
from nkern.cpu.primitives.vector import shuffled, splat
from nkern.jit.lowering import field, field_type
from nkern.jit.values import F64, I32, I64, VOID, Value, call, either, scalar_type


class Access:
    """Emits the reading or writing of one Vector's worth of stored elements.

    Only a row's ragged end is masked: with masks throughout, arrays beyond the cache stream at half the speed.
    """

    def __init__(self, builder: ir.IRBuilder, kind: Any, line: Any, column: Any) -> None:
        self.builder = builder
        self.spec = spec_of(kind)
        self.dtype = np.dtype(self.spec.dtype)
        self.element = scalar_type(self.dtype)
        self.nbytes = self.spec.lanes * self.dtype.itemsize
        self.vector = ir.VectorType(self.element, self.spec.lanes)
        self.address, self.step, self.repeat, stop = (
            Value(builder, field(builder, kind, line, name)) for name in ("address", "step", "repeat", "stop")
        )
        self.column = Value(builder, column)
        if self.spec.across:
            self.address += self.column * self.step
            self.column, self.step = stop.like(0), stop.like(self.dtype.itemsize)
        if self.spec.interleaved:
            self.column, stop = self.column * 2, stop * 2
        self.left = stop - self.column
        self.whole = self.left >= self.spec.lanes

    def read(self, change: Callable[[Value], Value] = lambda stored: stored) -> Value:
        """An element that fills many lanes goes through `change` before it is spread."""
        access = self.spec.access
        if access == "broadcast":
            return splat(change(self.first()), self.spec.lanes)
        if access == "repeated":
            return self._read_runs(change)
        if access == "strided":
            return change(either(self.whole, self._gather_whole, self._gather))
        return change(
            self._read_whole() if self.spec.padded else either(self.whole, self._read_whole, self._read_ragged)
        )

    def write(self, stored: Value) -> None:
        access, builder = self.spec.access, self.builder
        if access == "broadcast":
            builder.store(builder.extract_element(stored.raw, I32(0)), self._pointer(self.column), align=1)
        elif access == "strided":
            self._scatter(stored)
        elif self.spec.padded:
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
        if self.dtype.itemsize < host.MASKS_FROM:
            return self._read_pieces()
        zeros = Value(self.builder, ir.Constant(self.vector, None))
        arguments = [self._pointer(self.column, self.vector), I32(1), self._mask(), zeros.raw]
        return zeros.new(call(self.builder, f"llvm.masked.load.{zeros.suffix}.p0", self.vector, arguments))

    def _write_ragged(self, stored: Value) -> None:
        if host.HAS_MASKS:
            arguments = [stored.raw, self._pointer(self.column, self.vector), I32(1), self._mask()]
            call(self.builder, f"llvm.masked.store.{stored.suffix}.p0", VOID, arguments)
            return
        # A piece for each bit of the count. On AMD's cores, AVX2's masked stores take longer than all of these.
        for size in self._halvings():
            low, high = (shuffled(stored, stored, range(start, start + size)) for start in (0, size))
            with self.builder.if_then(self._has_piece(size).raw):
                self.builder.store(low.raw, self._piece(size), align=1)
            stored = stored.new(self.builder.select(self._has_piece(size).raw, high.raw, low.raw))

    def _read_pieces(self) -> Value:
        found = Value(self.builder, ir.Constant(ir.VectorType(self.element, 1), None))
        for size in reversed(self._halvings()):
            found = self._after_piece(size, found)
        return found

    def _after_piece(self, size: int, rest: Value) -> Value:
        lanes, zeros = range(2 * size), rest.new(ir.Constant(rest.raw.type, None))
        return either(
            self._has_piece(size),
            lambda: shuffled(rest.new(self.builder.load(self._piece(size), align=1)), rest, lanes),
            lambda: shuffled(rest, zeros, lanes),
        )

    def _halvings(self) -> list[int]:
        return [self.spec.lanes >> shift for shift in range(1, self.spec.lanes.bit_length())]

    def _has_piece(self, size: int) -> Value:
        return (self.left > 0).choose(self.left & size, 0) > 0

    def _piece(self, size: int) -> Any:
        """It follows the larger ones."""
        return self._pointer(self.column + (self.left & -2 * size), ir.VectorType(self.element, size))

    def first(self) -> Value:
        return self._element(self.column)

    def _element(self, index: Value) -> Value:
        return Value(self.builder, self.builder.load(self._pointer(index), align=1))

    def _pointer(self, index: Value, pointee: ir.Type | None = None) -> Any:
        return self.builder.inttoptr((self.address + index * self.step).raw, (pointee or self.element).as_pointer())

    def _count(self) -> Value:
        return (self.left < self.spec.lanes).choose(self.left, self.spec.lanes)

    def _mask(self) -> Any:
        return lanes_before(self.left, self.spec.lanes).raw

    def _read_runs(self, change: Callable[[Value], Value]) -> Value:
        """Fill the lanes with the first element, and then each later run of lanes with its own."""
        builder, lanes, repeat = self.builder, self.spec.lanes, self.repeat.cast("sitofp", F64)
        # An integer division would take longer than the rest of a norm's step. This is exact below 2**50.
        index = ((self.column.cast("sitofp", F64) + 0.5) * (repeat.like(1) / repeat)).cast("fptosi", I64)
        first, second_run = change(self._element(index)), (index + 1) * self.repeat - self.column

        def several() -> Value:
            result = cgutils.alloca_once_value(builder, splat(first, lanes).raw)
            with cgutils.for_range_slice(builder, second_run.raw, self._count().raw, self.repeat.raw) as (lane, run):
                later = splat(change(self._element(index + 1 + index.new(run))), lanes)
                earlier = lanes_before(index.new(lane), lanes)
                builder.store(earlier.choose(later.new(builder.load(result)), later).raw, result)
            return Value(builder, builder.load(result))

        return either(second_run >= lanes, lambda: splat(first, lanes), several)

    def _gather_whole(self) -> Value:
        """In registers: a wide load of narrow stores to the stack would wait for them all to retire."""
        vector = ir.Constant(self.vector, None)
        for lane in range(self.spec.lanes):
            vector = self.builder.insert_element(vector, self._element(self.column + lane).raw, I32(lane))
        return Value(self.builder, vector)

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


def lanes_before(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes, which are fewer than all."""
    return splat(count.cast("trunc", I32), lanes) > count.new(ir.VectorType(I32, lanes)(list(range(lanes))))


def spec_of(line: Any) -> AccessSpec:
    return field_type(line, "spec").value
