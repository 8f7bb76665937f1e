"""The one parallel loop, which hands each thread a run of a kernel's chunks.

Kernels compile in a third of the time without a `prange` of their own, and small calls never start a thread.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import njit, prange, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from nkern.cpu.compiler import KernelCache
from nkern.jit.lowering import Typed
from nkern.jit.values import I64, VOID
from nkern.targets import FIRST_PROCESS

# Numba's fallback threading layer aborts if two threads enter it, and under any layer the cores are taken.
_pool = threading.Lock()


@intrinsic
def _call(typing: Any, function: Any, words: Any, first: Any, stop: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], ir.FunctionType(VOID, [I64] * 3).as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), emit


@intrinsic
def _address_of(typing: Any, words: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(words)(context, builder, values[0]).data, I64)

    return types.int64(words), emit


@njit(parallel=True, nogil=True)
def _share_out(function: int, words: bytes, chunks: int) -> None:
    address = _address_of(words)
    for chunk in prange(chunks):
        _call(function, address, chunk, chunk + 1)


@functools.cache
@global_compiler_lock
def _started() -> Callable[[int, bytes, int], None]:
    # Numba and torch share one OpenMP, whose thread count Numba resets as it starts.
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    numba.get_num_threads()
    if torch:
        torch.set_num_threads(torch_threads)
    _share_out._cache = KernelCache("threads")
    return _share_out.compile((types.int64, numba.typeof(b""), types.int64))


def worth(shares: int) -> int:
    """How many threads to use for so many shares of work."""
    return min(max(shares, 1), numba.config.NUMBA_NUM_THREADS)


def prepare() -> None:
    """Compile the loop now, so that a profile does not charge it to an op."""
    if os.getpid() == FIRST_PROCESS:
        _started()


def run(function: int, words: bytes, chunks: int) -> bool:
    """Run the chunks in parallel, or return False if the caller must run them itself."""
    # OpenMP kills a forked child that uses it.
    if os.getpid() != FIRST_PROCESS or not _pool.acquire(blocking=False):
        return False
    try:
        _started()(function, words, chunks)
    finally:
        _pool.release()
    return True
