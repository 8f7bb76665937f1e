"""Binds a template to its arguments and its compiled function."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

from nkern.core import symbolic
from nkern.core.device import Launch, Words
from nkern.cpu.runtime import ahead, compiler, threads
from nkern.ir.plan import Plan
from nkern.jit import arguments
from nkern.jit.arguments import Arguments, Function

RUN = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_RUN_ONE, _FIRST, _SECOND = ctypes.CFUNCTYPE(None), ctypes.c_int64(0), ctypes.c_int64(1)
"""For a single chunk. Declared arguments would take a tenth of a small call to convert."""


def launch(plan: Plan, template: str, tree: Any, lanes: int, chunks: int) -> None:
    """Call `template(chunk, *tree)` for each chunk."""
    plan.launch(_Kernel(plan, arguments.split((tree, Function(template))), lanes, chunks).launch)


class Packed(NamedTuple):
    """A launch with its words."""

    function: int
    words: bytes
    chunks: int
    call: Callable[[], None]


def packed(launch: Launch, words: Words) -> Packed:
    """Of a launch that this module has made."""
    return cast(Any, launch).__self__.at(words)


class _Kernel:
    def __init__(self, plan: Plan, bound: Arguments, lanes: int, chunks: int) -> None:
        self._wanted = bound.signature, symbolic.concrete(lanes)
        layout, self._pick = bound.packing(plan.value)
        self._pack, self._chunks = layout.pack, plan.value(_SECOND if chunks == 1 else chunks)
        self._first = _FIRST if chunks == 1 else 0
        self._run = self._bind_and_run if ahead.defers(self._wanted) else self._bound()

    @property
    def _function(self) -> int:
        return compiler.compiled(*self._wanted).address

    def _bound(self) -> Any:
        function = self._function
        return _RUN_ONE(function) if self._first is _FIRST else threads.shared_out(function, RUN(function))

    def _bind_and_run(self, *given: Any) -> None:
        """Python 3.11's `cached_property` would hold a lock while this compiles, and a forked child inherit it."""
        self._run = self._bound()
        self._run(*given)

    def launch(self, words: Words, stream: int) -> None:
        self._run(self._pack(*self._pick(words)), self._first, words[self._chunks])

    def at(self, words: Words) -> Packed:
        fields, chunks = self._pack(*self._pick(words)), words[self._chunks]
        call = partial(self._bound(), fields, self._first, chunks)
        return Packed(self._function, fields, 1 if chunks is _SECOND else chunks, call)
