"""Binds a template to its arguments and its compiled function."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from nkern.core.device import Launch
from nkern.cpu.runtime import compiler, threads
from nkern.ir.plan import Plan
from nkern.jit import arguments
from nkern.jit.arguments import Arguments, Function

_RUN = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def launch(plan: Plan, template: str, tree: Any, lanes: int, chunks: int) -> None:
    """Call `template(chunk, *tree)` for each chunk."""
    plan.launch(_Kernel(arguments.split((tree, Function(template))), lanes, chunks).launch)


def record(steps: list[tuple[Launch, list[int]]]) -> Callable[[int], None]:
    calls = [_prepared(launch, addresses) for launch, addresses in steps]

    def replay(stream: int) -> None:
        for call in calls:
            call()

    return replay


def _prepared(launch: Launch, addresses: list[int]) -> Callable[[], None]:
    kernel = getattr(launch, "__self__", None)
    return kernel.at(addresses) if isinstance(kernel, _Kernel) else partial(launch, addresses, 0)


class _Kernel:
    def __init__(self, bound: Arguments, lanes: int, chunks: int) -> None:
        function = compiler.compiled(bound.signature, lanes).address
        assert function is not None
        self._chunks, self._pick = chunks, bound.pick
        self._run = _RUN(function) if chunks == 1 else threads.shared_out(function, _RUN(function))
        self._pack = partial(
            struct.Struct(f"{len(bound.constants)}s{bound.signature.addresses}Q").pack, bound.constants
        )

    def launch(self, addresses: list[int], stream: int) -> None:
        self._run(self._pack(*self._pick(addresses)), 0, self._chunks)

    def at(self, addresses: list[int]) -> Callable[[], None]:
        """The launch with its words already packed."""
        return partial(self._run, self._pack(*self._pick(addresses)), 0, self._chunks)
