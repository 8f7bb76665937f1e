"""Where a thread is, and how threads wait for one another and pass numbers: in a warp, a block or a cluster."""

from typing import Any

from llvmlite import ir
from numba import cuda, types
from numba.cuda.extending import intrinsic

from nkern.cuda.primitives import ptx
from nkern.cuda.primitives.tile import TileType
from nkern.jit.lowering import Typed
from nkern.jit.values import F64, I8, I32, I64, Value

_SHARED = 3  # NVVM's address space.


@cuda.jit(device=True, forceinline=True)
def thread_index() -> int:
    return types.int64(types.uint32(cuda.threadIdx.x))  # Knowing that it has no sign, LLVM divides by shifting.


@cuda.jit(device=True, forceinline=True)
def block_index() -> int:
    return types.int64(types.uint32(cuda.blockIdx.x))


@cuda.jit(device=True, forceinline=True)
def sync_block() -> None:
    cuda.syncthreads()


sync_warp = ptx.instruction("bar.warp.sync -1;")


def _from_first_lane(own: Value) -> Any:
    """A shuffle tells the assembler that a branch on its result keeps the warp together."""
    return ptx.convergent("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", I32, own).cast("zext", I64).raw


@intrinsic
def warp_index(typing: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _from_first_lane(ptx.pure("mov.u32 $0, %tid.x;", I32, builder=builder) >> 5)

    return types.int64(), emit


@intrinsic
def warp_uniform(typing: Any, number: Any) -> Typed:
    """A 32-bit integer that the whole warp holds, as the assembler then knows."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _from_first_lane(Value(builder, values[0]).cast("trunc", I32))

    return types.int64(types.int64), emit


@intrinsic
def take_ticket(typing: Any, counter: Any) -> Typed:
    """Add 1 to the uint32 at an address, atomically, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        text, address = "atom.global.inc.u32 $0, [$1], -1;", Value(builder, values[0])
        return ptx.effect(builder, text, address, updated=[Value(builder, I32(0))])[0].cast("zext", I64).raw

    return types.int64(types.int64), emit


def shared_address(builder: ir.IRBuilder) -> Value:
    memory = builder.module.globals.get("nkern_shared")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "nkern_shared", _SHARED)
        memory.linkage, memory.align = "external", 1024
    return Value(builder, builder.ptrtoint(memory, I64))


@intrinsic
def shared_memory(typing: Any) -> Typed:
    """The address of the block's shared memory, whose size is set at the launch."""
    return types.int64(), lambda context, builder, *_: shared_address(builder).raw


@intrinsic
def shfl_xor(typing: Any, tile: Any, distance: Any) -> Typed:
    """The `tile` of the warp's thread whose index is this one's XOR `distance`. The whole warp must call it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def swap(number: Value) -> Value:
            if number.element == F64:
                low, high = (swap((number.bits_as(I64) >> shift).cast("trunc", I32)) for shift in (0, 32))
                return (low.cast("zext", I64) | high.cast("zext", I64) << 32).bits_as(F64)
            text = "shfl.sync.bfly.b32 $0, $0, $1, 31, -1;"
            return ptx.effect(builder, text, Value(builder, values[1]), updated=[number])[0]

        return tile.pack([swap(number) for number in tile.unpack(builder, values[0])])

    return tile(tile, types.int32), emit


pdl_launch_dependents = ptx.instruction("griddepcontrol.launch_dependents;")
"""It may then start up, as far as its own wait."""
pdl_wait = ptx.instruction("griddepcontrol.wait;")

# An mbarrier is eight bytes of shared memory that count arrivals and bytes, and flip phase when both are in.
mbarrier_init = ptx.instruction("mbarrier.init.shared::cta.b64 [$0], $1; fence.mbarrier_init.release.cluster;", "rr")
"""(mbarrier, arrivals a phase)"""
mbarrier_expect_tx = ptx.instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "rr")
"""(mbarrier, bytes), which counts as an arrival."""
mbarrier_wait = ptx.instruction(
    "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra AGAIN; }", "rr"
)
"""(mbarrier, the parity of the phase to wait out)"""

cluster_arrive = ptx.instruction("barrier.cluster.arrive.relaxed;")
cluster_wait = ptx.instruction("barrier.cluster.wait;")
"""Until every thread of the cluster has joined."""


@intrinsic
def st_async(typing: Any, addresses: Any, tile: TileType, mbarrier: Any, block: Any) -> Typed:
    """Write each vector of `tile` to the shared memory of one of the cluster's blocks, and tell its mbarrier."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def remote(address: Value) -> Value:
            return ptx.pure("mapa.shared::cluster.u32 $0, $1, $2;", I32, address, Value(builder, values[3]))

        bits = ir.IntType(tile.scalar.bitwidth)
        text = f"st.async.shared::cluster.mbarrier::complete_tx::bytes.b{bits.width} [$0], $1, [$2];"
        theirs = remote(Value(builder, values[2]))
        for address, number in zip(addresses.unpack(builder, values[0]), tile.unpack(builder, values[1])):
            ptx.effect(builder, text, remote(address.cast("trunc", I32)), number.bits_as(bits), theirs)
        return context.get_dummy_value()

    return types.none(addresses, tile, types.int32, types.int32), emit
