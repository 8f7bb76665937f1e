"""The one parallel loop, which hands each thread a run of a kernel's chunks.

Kernels compile in a third of the time without a `prange` of their own, and small calls never start a thread.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import njit, prange, types
from numba.extending import intrinsic

from nkern.core import process
from nkern.core.process import FIRST_PROCESS
from nkern.cpu import compat
from nkern.cpu.primitives.control import call_at
from nkern.cpu.runtime.compiler import cache_entry
from nkern.jit.lowering import Typed
from nkern.jit.values import I64

Run = Callable[[bytes, int, int], None]
"""Takes a kernel's words, its first chunk and the one to stop at."""

# Numba's fallback threading layer aborts if two threads enter it, and under any layer the cores are taken.
_pool = threading.Lock()
_NO_EXEC_SINCE_FORK = 0x40  # Among a Linux process's flags.


def _may_have_inherited_openmp() -> bool:
    """Whether this is a forked child, of a parent that never imported nkern but may have used GNU OpenMP."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return bool(flags & _NO_EXEC_SINCE_FORK) and b"libgomp" in Path("/proc/self/maps").read_bytes()
    except OSError:
        return False


# OpenMP hangs or kills a forked child that uses it. Kernels that were bound before the fork find the pool taken.
_INHERITED = _may_have_inherited_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(_pool.acquire, False))


@intrinsic
def _address_of(typing: Any, words: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(words)(context, builder, values[0]).data, I64)

    return types.int64(words), emit


@njit(parallel=True, nogil=True)
def _share_out(function: int, words: bytes, chunks: int) -> None:
    address = _address_of(words)
    for chunk in prange(chunks):
        call_at(function, (address, np.int64(chunk), np.int64(chunk) + 1))


def _may_start_openmp() -> bool:
    """By Numba's settings. People choose another layer because a second copy of OpenMP aborts their process."""
    layer, order = str(numba.config.THREADING_LAYER).lower(), numba.config.THREADING_LAYER_PRIORITY
    if layer == "default":
        return "omp" in itertools.takewhile(lambda name: name != "workqueue", order)
    return layer in ("omp", "threadsafe") or (layer == "forksafe" and sys.platform != "linux")


@contextlib.contextmanager
def _keeping_openmps_count() -> Iterator[None]:
    """Numba resets OpenMP's thread count as it starts. That is torch's too, even if torch is imported later."""
    restore = None
    if _may_start_openmp():
        with contextlib.suppress(ImportError, OSError, AttributeError):
            openmp = ctypes.CDLL(process.imported("numba.np.ufunc.omppool").__file__)
            restore = functools.partial(openmp.omp_set_num_threads, openmp.omp_get_max_threads())
    yield
    if restore:
        restore()


@functools.cache
@process.compile_lock()
@compat.global_compiler_lock
def _started() -> Callable[[int, bytes, int], None]:
    with _keeping_openmps_count():
        numba.get_num_threads()
    compat.keep_in(cache_entry([__name__]), _share_out)
    return _share_out.compile((types.int64, numba.typeof(b""), types.int64))


def worth(shares: int) -> int:
    """How many threads to use for so many shares of work."""
    return min(max(shares, 1), numba.config.NUMBA_NUM_THREADS)


def shared_out(function: int, serially: Run) -> Run:
    """What runs a kernel's chunks in parallel, when it can. The loop is compiled now, and not in a profiled op."""
    if _INHERITED or os.getpid() != FIRST_PROCESS:
        return serially
    share_out, acquire, release = _started(), _pool.acquire, _pool.release

    def run(words: bytes, first: int, stop: int) -> None:
        if not acquire(False):
            return serially(words, first, stop)
        try:
            share_out(function, words, stop)
        finally:
            release()

    return run
