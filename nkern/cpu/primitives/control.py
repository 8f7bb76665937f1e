"""What threads need to share out kernels: calls by address, and counters that several may use at once."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nkern.jit.lowering import Typed
from nkern.jit.values import I64, VOID, call


@intrinsic
def call_at(typing: Any, function: Any, arguments: Any) -> Typed:
    """Call the C function at an address, with a tuple of 64-bit integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        builder.call(builder.inttoptr(values[0], ir.FunctionType(VOID, [I64] * len(given)).as_pointer()), given)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), emit


@intrinsic
def count_up(typing: Any, address: Any) -> Typed:
    """Add 1 to a counter, and give what it held. Whoever sees the new count sees all that this thread has written."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), I64(1), "acq_rel")

    return types.int64(types.int64), emit


@intrinsic
def count_at(typing: Any, address: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def pause(typing: Any) -> Typed:
    """Leave the core to its other hardware thread for a moment."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if platform.machine().lower() in ("x86_64", "amd64"):
            call(builder, "llvm.x86.sse2.pause", VOID, [])
        return context.get_dummy_value()

    return types.none(), emit
