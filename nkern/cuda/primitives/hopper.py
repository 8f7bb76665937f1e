"""The primitives that only Hopper has: TMA, products that read shared memory (wgmma), and warps with roles."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cuda.extending import intrinsic

from nkern.cuda.params.hardware import MAP_BYTES, MAPS_PARAMETER
from nkern.cuda.params.mma import BOX, LINE_BYTES, MMA_K, SWIZZLE_BYTES, Boxes
from nkern.cuda.primitives import formats, ptx
from nkern.cuda.primitives.tile import TileType, elementwise
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, I32, I64, Value

_SWIZZLE_128 = 1 << 30
_ADDRESS_BITS = (1 << 18) - 1
_COMMIT = "wgmma.commit_group.sync.aligned;"

mbarrier_arrive = ptx.instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", "r")
"""(mbarrier)"""
cp_async_arrive = ptx.instruction("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", "r")
"""(mbarrier), at which this thread's `cp.async`s arrive when they are done."""
fence_proxy_async = ptx.instruction("fence.proxy.async.shared::cta;")
"""So that TMA sees what this thread has written to shared memory, and the mbarriers that it has opened."""
tma_load = ptx.instruction(
    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$2, {$3, $4, $5, $6}], [$1];",
    "rrlrrrr",
)
"""(to, the mbarrier that counts the bytes, tensor map, four coordinates from the innermost). Outside, it copies 0."""
tma_prefetch = ptx.instruction("cp.async.bulk.prefetch.tensor.4d.L2.global [$0, {$1, $2, $3, $4}];", "lrrrr")
"""The same into the L2 cache, from (tensor map, four coordinates)."""
tma_store = ptx.instruction(
    "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [$1, {$2, $3, $4, $5}], [$0];", "rlrrrr"
)
"""(from, tensor map, four coordinates). Outside, it copies nothing."""
tma_store_commit = ptx.instruction("cp.async.bulk.commit_group;")
tma_store_wait = ptx.instruction("cp.async.bulk.wait_group.read $0;", "n")
"""(how many of this thread's newest committed groups may still be reading shared memory)"""
prefetch_tensor_map = ptx.instruction("prefetch.tensormap [$0];", "l")
bulk_load = ptx.instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$2], $3, [$1];", "rrlr"
)
"""(to, the mbarrier that counts the bytes, from, how many), all multiples of 16."""

take_registers = ptx.instruction("setmaxnreg.inc.sync.aligned.u32 $0;", "n")
give_registers = ptx.instruction("setmaxnreg.dec.sync.aligned.u32 $0;", "n")
"""(how many each thread of the warpgroup is to have)"""
barrier_sync = ptx.instruction("bar.sync $0, $1;", "rr")
"""(a named barrier from 1 to 15, how many threads wait at it)"""


@elementwise
def swizzle_of(line_offset: Value, bits: Value) -> Value:
    """Which of these bits TMA flips in the addresses of a line, by its distance from the start of its box."""
    return line_offset >> 3 & bits


@intrinsic
def elect_one(typing: Any) -> Typed:
    """True in one thread of the warp, which must call it whole. The assembler then knows that it is alone."""
    text = "{ .reg .pred one; elect.sync _|one, -1; selp.b32 $0, 1, 0, one; }"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (word,) = ptx.effect(builder, text, updated=[Value(builder, I32(0))])
        return builder.icmp_unsigned("!=", word.raw, I32(0))  # It does not see through any other comparison.

    return types.boolean(), emit


@intrinsic
def tensor_map(typing: Any, number: Any) -> Typed:
    """The address of one of the kernel's tensor maps, for a Tag of its number."""
    offset = number.value * MAP_BYTES
    text = f"{{ .reg .b64 own; mov.b64 own, {MAPS_PARAMETER}; cvta.param.u64 own, own; add.s64 $0, own, {offset}; }}"
    return types.int64(number), lambda context, builder, *_: ptx.pure(text, I64, builder=builder).raw


@intrinsic
def wgmma(typing: Any, sums: TileType, a: Any, b: Any, kind: Any) -> Typed:
    """Four warps start adding 64 rows of `a` times `b` to an accumulator. `kind` is a Tag of a Wgmma.

    `b` is an address in shared memory, and `a` is one too, or pairs. The vectors of `sums` take turns between a
    thread's two rows, so a row may be one vector or many.
    """
    spec, count = kind.value, sums.array.count
    name, flags = formats.NAMES[np.dtype(spec.dtype)], [int(boxes.transposed) for boxes in (spec.a, spec.b) if boxes]
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{MMA_K}.f32.{name}.{name} {ptx.registers(0, count)}"

    def step(k: int) -> str:
        setting = _describe("a", count + 1, spec.a, k) if spec.a else ""
        left = "a" if spec.a else ptx.registers(count + 1 + 4 * k // MMA_K, 4)
        options = ", ".join(map(str, [int(spec.accumulates or k > 0), 1, 1, *flags]))
        return f"{setting} {_describe('b', count, spec.b, k)} {product}, {left}, b, {options};"

    steps = " ".join(map(step, range(0, spec.depth, MMA_K)))
    text = f"{{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned; {steps} {_COMMIT} }}"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def start(address: Any) -> Value:
            return (Value(builder, address).cast("trunc", I32) & _ADDRESS_BITS) >> 4

        order, numbers = _register_order(sums), sums.unpack(builder, values[0])
        if not spec.accumulates:
            numbers = [Value(builder, ir.Constant(F32, ir.Undefined))] * count
        left = [start(values[1])] if spec.a else [w for two in zip(*a.unpack_vectors(builder, values[1])) for w in two]
        found = dict(
            zip(order, ptx.effect(builder, text, start(values[2]), *left, updated=[numbers[i] for i in order]))
        )
        return sums.pack([found[index] for index in range(count)])

    return sums(sums, types.int64 if spec.a else a, types.int64, kind), emit


def _register_order(sums: TileType) -> list[int]:
    """The instruction takes two columns of the upper row, and then the same two of the lower."""
    return [
        (upper + row) * sums.vec + column + element
        for upper in range(0, sums.vectors, 2)
        for column in range(0, sums.vec, 2)
        for row in (0, 1)
        for element in (0, 1)
    ]


def _describe(register: str, start: int, boxes: Boxes, k: int) -> str:
    """Sets a descriptor: where the elements from `k` lie, and how far on the next box and the next eight lines are."""
    box_bytes = boxes.lines * LINE_BYTES
    skipped = k * LINE_BYTES if boxes.transposed else k // BOX * box_bytes + k % BOX * 2
    low, high = skipped >> 4 | box_bytes >> 4 << 16, SWIZZLE_BYTES >> 4 | _SWIZZLE_128
    return f"add.s32 low, ${start}, {low}; mov.b64 {register}, {{low, {high}}};"


wgmma_wait_previous = ptx.instruction("wgmma.wait_group.sync.aligned 1;")
"""All but the last that was started."""


def _passing(text: str) -> Any:
    """A primitive that returns its Tile, which is worked out before the instruction and read only after it."""

    def typed(typing: Any, tile: TileType) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return tile.pack(ptx.effect(builder, text, updated=tile.unpack(builder, values[0])))

        return tile(tile), emit

    return intrinsic(typed)


wgmma_wait = _passing("wgmma.wait_group.sync.aligned 0;")
"""(sums), which may be read only once they have come through here, or through `settled` after a wait."""
settled = _passing("")
