"""The primitives that only Hopper has: TMA (TMA), and products that read shared memory (wgmma)."""

from typing import Any

import numpy as np
from numba import types
from numba.cuda.extending import intrinsic

from nkern.cuda.params.hardware import MAPS_PARAMETER
from nkern.cuda.params.matmul import BOX, BOX_BYTES
from nkern.cuda.primitives import formats, ptx
from nkern.cuda.primitives.tile import TileType
from nkern.jit.lowering import Typed
from nkern.jit.values import I32, I64, Value

_SWIZZLE_128 = 1 << 30
_ADDRESS_BITS = (1 << 18) - 1
_COMMIT = "wgmma.commit_group.sync.aligned;"
_LINE_BYTES = BOX_BYTES // BOX
_WGMMA_K = 16  # Of one instruction.

mbarrier_arrive = ptx.instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", "r")
"""(mbarrier)"""
fence_proxy_async = ptx.instruction("fence.proxy.async.shared::cta;")
"""So that TMA sees them open."""
tma_load = ptx.instruction(
    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$2, {$3, $4, $5, $6}], [$1];",
    "rrlrrrr",
)
"""(to, the mbarrier that counts the bytes, tensor map, four coordinates from the innermost). Outside, it copies 0."""
tma_prefetch = ptx.instruction("cp.async.bulk.prefetch.tensor.4d.L2.global [$0, {$1, $2, $3, $4}];", "lrrrr")
"""The same into the L2 cache, from (tensor map, four coordinates)."""


@intrinsic
def elect_one(typing: Any) -> Typed:
    """True in one thread of the warp, which must call it whole. The assembler then knows that it is alone."""
    text = "{ .reg .pred one; elect.sync _|one, -1; selp.b32 $0, 1, 0, one; }"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return (ptx.effect(builder, text, updated=[Value(builder, I32(0))])[0] > 0).raw

    return types.boolean(), emit


@intrinsic
def tensor_maps(typing: Any) -> Typed:
    """The address of the kernel's tensor maps."""
    text = f"{{ .reg .b64 own; mov.b64 own, {MAPS_PARAMETER}; cvta.param.u64 $0, own; }}"
    return types.int64(), lambda context, builder, *_: ptx.pure(text, I64, builder=builder).raw


@intrinsic
def wgmma(typing: Any, sums: TileType, x: Any, weights: Any, kind: Any) -> Typed:
    """Four warps start adding 64 rows by 64 deep of `x` times `weights`, which TMA laid out, to `sums`.

    `kind` is a Tag of their dtype and whether each is transposed, with its lines along M or N and not K.
    """
    dtype, *transposed = kind.value
    name, count = formats.NAMES[np.dtype(dtype)], sums.array.count
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{_WGMMA_K}.f32.{name}.{name} {ptx.registers(0, count)}"
    flags = ", ".join(str(int(flag)) for flag in transposed)
    steps = [
        f"{_describe('a', count, transposed[0], step)} {_describe('b', count + 1, transposed[1], step)} "
        f"{product}, a, b, 1, 1, 1, {flags};"
        for step in range(BOX // _WGMMA_K)
    ]
    text = f"{{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned; {' '.join(steps)} {_COMMIT} }}"

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        starts = [(Value(builder, address).cast("trunc", I32) & _ADDRESS_BITS) >> 4 for address in values[1:3]]
        return sums.pack(ptx.effect(builder, text, *starts, updated=sums.unpack(builder, values[0])))

    return sums(sums, types.int64, types.int64, kind), emit


def _describe(register: str, start: int, transposed: bool, step: int) -> str:
    """Sets a descriptor: where a step's elements lie, and how far on the next box and the next eight lines are."""
    skipped = step * _WGMMA_K * (_LINE_BYTES if transposed else 2)
    low, high = skipped >> 4 | BOX_BYTES >> 4 << 16, 8 * _LINE_BYTES >> 4 | _SWIZZLE_128
    return f"add.s32 low, ${start}, {low}; mov.b64 {register}, {{low, {high}}};"


wgmma_wait_previous = ptx.instruction("wgmma.wait_group.sync.aligned 1;")
"""All but the last that was started."""


@intrinsic
def wgmma_wait(typing: Any, sums: TileType) -> Typed:
    """`sums`, which may be read only once they have come through here."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        text = "wgmma.wait_group.sync.aligned 0;"
        return sums.pack(ptx.effect(builder, text, updated=sums.unpack(builder, values[0])))

    return sums(sums), emit
