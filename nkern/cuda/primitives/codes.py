"""Reading a quantised weight's codes as numbers."""

from typing import Any

from numba import types
from numba.cuda.extending import intrinsic

from nkern.cuda.primitives import ptx
from nkern.cuda.primitives.memory import Access, tile_of
from nkern.cuda.primitives.tile import TileType
from nkern.jit.lowering import Typed
from nkern.jit.values import F32, I32, Value


@intrinsic
def load_biased(typing: Any, cursor: Any, bias: TileType) -> Typed:
    """`bias`, which is `BYTE_BIAS`, plus each byte. Setting bits is several times as fast as a conversion.

    Were the bias a constant, the instruction would have no room for another, and take two.
    """
    tile = tile_of(cursor)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = bias.unpack(builder, values[1])[0].bits_as(I32)
        return tile.pack(
            [
                ptx.pure(f"prmt.b32 $0, $1, $2, 0x74{byte}4;", F32, word.cast("zext", I32), bits)
                for vector in Access(builder, cursor, values[0]).read()
                for word in vector
                for byte in range(word.element.width // 8)
            ]
        )

    return tile(cursor, bias), emit


@intrinsic
def load_levels(typing: Any, cursor: Any, column: Any, table: Any) -> Typed:
    """What a Tag of 16 numbers gives for each four bits of the vectors from `column`. The whole warp must call it."""
    tile = tile_of(cursor)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = Access(builder, cursor, values[0], share=2)
        # Each thread holds one entry, and a shuffle looks it up: it ignores all but the low bits of its index.
        lane = ptx.pure("mov.u32 $0, %laneid;", I32, builder=builder) & 15
        entry = Value(builder, F32(0))
        for code, level in enumerate(table.value):
            entry = lane.equals(code).choose(level, entry)
        first = (Value(builder, values[1]).cast("trunc", I32) & 1) << 2 if tile.vec == 1 else 0
        shuffle = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        levels = []
        for vector in access.read():
            codes = [word.cast("zext", I32) >> shift for word in vector for shift in range(0, word.element.width, 4)]
            levels += [ptx.convergent(shuffle, F32, entry, code >> first) for code in codes[: tile.vec]]
        return tile.pack(levels)

    return tile(cursor, types.int64, table), emit
