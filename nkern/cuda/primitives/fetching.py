"""Starts memory on its way to a cache or to shared memory, without waiting for it."""

from typing import Any

from numba import types
from numba.cuda.extending import intrinsic

from nkern.cuda.params.hardware import AMPERE, HOPPER, VECTOR_BYTES
from nkern.cuda.primitives import ptx
from nkern.cuda.primitives.memory import Access, spec_of
from nkern.cuda.primitives.tile import TileType
from nkern.jit.lowering import Typed, nothing
from nkern.jit.values import I32, Value


@intrinsic
def prefetch(typing: Any, cursor: Any, nbytes: Any) -> Typed:
    """Have TMA, on a GPU that has one, start bringing `nbytes` from the first vector into the L2 cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access, length = Access(builder, cursor, values[0]), Value(builder, values[1])
        start, mask = access.addresses[0], access.masks[0]
        first, stop = (start + (VECTOR_BYTES - 1)) & -VECTOR_BYTES, (start + length) & -VECTOR_BYTES
        text = "cp.async.bulk.prefetch.L2.global [$0], $1;"
        ptx.effect(builder, text, first, (stop - first).cast("trunc", I32), when=mask & (first < stop))
        return context.get_dummy_value()

    return types.none(cursor, types.int64), emit if spec_of(cursor).capability >= HOPPER else nothing


@intrinsic
def prefetch_vectors(typing: Any, cursor: Any) -> Typed:
    """Start bringing the sector of each into the L2 cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, cursor, values[0])
        for address, mask in zip(access.addresses, access.masks):
            ptx.effect(builder, "prefetch.global.L2 [$0];", address, when=mask)
        return context.get_dummy_value()

    return types.none(cursor), emit


@intrinsic
def cp_async_zfill(typing: Any, source: Any, target: Any) -> Typed:
    """`move` to shared memory within one dtype, which goes past the registers where the GPU and the vectors allow."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old, new = Access(builder, source, values[0]), Access(builder, target, values[1])
        nbytes = old.count * old.dtype.itemsize
        if old.spec.capability < AMPERE or nbytes < 4:
            new.write(old.read())
            return context.get_dummy_value()
        level, ahead = "cg" if nbytes == VECTOR_BYTES else "ca", 256 if old.spec.space == "ahead" else 128
        text = f"cp.async.{level}.shared.global.L2::{ahead}B [$0], [$1], {nbytes}, $2;"
        for origin, is_read, place, is_written in zip(old.addresses, old.masks, new.addresses, new.masks):
            ptx.effect(builder, text, place, origin, is_read.choose(place.like(nbytes), 0), when=is_written)
        return context.get_dummy_value()

    return types.none(source, target), emit


@intrinsic
def cp_async_wait_all(typing: Any, spec: Any) -> Typed:
    """For this thread's `cp_async_zfill`s, on the GPU that a Tag of an AccessSpec names."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        ptx.effect(builder, "cp.async.wait_all;")
        return context.get_dummy_value()

    return types.none(spec), emit if spec.value.capability >= AMPERE else nothing


@intrinsic
def cp_async_bytes(typing: Any, source: Any, target: Any, steps: TileType, nbytes: Any) -> Typed:
    """`cp.async` between two addresses, for the 16 bytes at each of `steps`. Nothing from `nbytes` on is read."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        origin, place, length = (Value(builder, values[index]) for index in (0, 1, 3))
        for step in steps.unpack(builder, values[2]):
            left = length - step.cast("trunc", I32)
            arguments = place + step.cast("trunc", I32), origin + step, (left < VECTOR_BYTES).choose(left, VECTOR_BYTES)
            ptx.effect(builder, "cp.async.cg.shared.global [$0], [$1], 16, $2;", *arguments, when=left > 0)
        return context.get_dummy_value()

    return types.none(types.int64, types.int32, steps, types.int32), emit


cp_async_commit = ptx.instruction("cp.async.commit_group;")
"""Of the moves that this thread has started since the last."""
cp_async_wait = ptx.instruction("cp.async.wait_group $0;", "n")
"""(how many of the newest may stay unfinished)"""

prefetch_sector = ptx.instruction("prefetch.global.L2 [$0];", "l")
"""(address) Starts bringing it into L2."""
