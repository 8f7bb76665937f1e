"""Compiles a kernel to a C function, `void run(int64 *words, int64 first_chunk, int64 stop_chunk)`."""

import functools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba import types
from numba.extending import intrinsic

from nkern.core import cache, process
from nkern.cpu import compat
from nkern.cpu.params import host
from nkern.cpu.primitives.vector import VectorType
from nkern.jit import lowering
from nkern.jit.arguments import Signature

_TOOLS = (numba.__version__, llvmlite.__version__, sys.version, host.IDENTITY)
_C_SIGNATURE = (types.CPointer(types.int64), types.int64, types.int64), types.void


def cache_entry(modules: Iterable[str], *key: object) -> Path:
    return cache.entry("cpu", modules, _TOOLS, key)


def path_of(signature: Signature) -> Path:
    return cache_entry(signature.modules("nkern.cpu"), signature)


@functools.cache
@process.compile_lock()
def compiled(signature: Signature, lanes: int) -> Any:
    """The function for a tree of `(its template's arguments after the chunk, the template)`."""
    path = path_of(signature)
    entry = _entry(lowering.unpacker(signature, "nkern.cpu", lambda dtype: VectorType(dtype, lanes), intrinsic))
    entry.__qualname__ = f"nkern_{path.name}"  # Symbols are shared by all that the process loads.
    return compat.c_function(entry, _C_SIGNATURE, path)


def _entry(unpack: Any) -> Callable[..., None]:
    def entry(words: Any, first: int, stop: int) -> None:
        arguments, template = unpack(words)
        for chunk in range(first, stop):
            template(chunk, *arguments)

    return entry
