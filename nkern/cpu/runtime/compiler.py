"""Compiles a kernel to a C function, `void run(int64 *words, int64 first_chunk, int64 stop_chunk)`."""

import functools
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite
import numba
from numba import types
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.extending import intrinsic

from nkern.core import cache, process
from nkern.cpu.params import host
from nkern.cpu.primitives.vector import VectorType
from nkern.jit import lowering
from nkern.jit.arguments import Signature

_TOOLS = (numba.__version__, llvmlite.__version__, sys.version, host.IDENTITY)
_C_SIGNATURE = (types.CPointer(types.int64), types.int64, types.int64), types.void


class KernelCache(NullCache):
    """Keeps a compiled function in nkern's cache.

    Numba's own can load the wrong variant when two processes fill it, and misses edits to inlined helpers.
    """

    def __init__(self, modules: Iterable[str], *key: object) -> None:
        self.path = cache.entry("cpu", modules, _TOOLS, key)

    def load_overload(self, signature: Any, context: Any) -> Any:
        code = cache.load(self.path)
        if code is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        cache.save(self.path, serialize.dumps(compiled._reduce()))


@functools.cache
@process.compile_lock()
def compiled(signature: Signature, lanes: int) -> CFunc:
    """The function for a tree of `(its template's arguments after the chunk, the template)`."""
    kernel_cache = KernelCache(signature.modules("nkern.cpu"), signature)
    entry = _entry(intrinsic(lowering.unpacker(signature, "nkern.cpu", lambda dtype: VectorType(dtype, lanes))))
    entry.__qualname__ = f"nkern_{kernel_cache.path.name}"  # Symbols are shared by all that the process loads.
    function = CFunc(entry, _C_SIGNATURE, {}, {"error_model": "numpy", "_nrt": False})
    function._cache = kernel_cache  # type: ignore[attr-defined]
    function.compile()
    return function


def _entry(unpack: Any) -> Callable[..., None]:
    def entry(words: Any, first: int, stop: int) -> None:
        arguments, template = unpack(words)
        for chunk in range(first, stop):
            template(chunk, *arguments)

    return entry
