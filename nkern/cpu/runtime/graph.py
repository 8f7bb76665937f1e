"""Replays recorded launches."""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.core.device import Launch, Words
from nkern.cpu.primitives.memory import LINE_BYTES
from nkern.cpu.runtime import compiler, threads
from nkern.cpu.runtime.kernel import RUN, Packed, packed
from nkern.jit import arguments
from nkern.jit.arguments import Function

_WORDS = struct.Struct("4q")


def _address_of(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


if sys.platform == "win32":
    _GIVE_WAY = _address_of(ctypes.windll.kernel32.SwitchToThread)
else:
    _GIVE_WAY = _address_of(ctypes.CDLL(None).sched_yield)


def record(steps: list[tuple[Launch, Words]]) -> Callable[[int], None]:
    launches = [found for launch, words in steps if (found := packed(launch, words)).chunks]
    shared_out = sum(launch.chunks > 1 for launch in launches)
    calls = [_Stages(launches)] if shared_out > 1 else [launch.call for launch in launches]

    def replay(stream: int) -> None:
        for call in calls:
            call()

    return replay


class _Stages:
    """Launches as `templates.stages` takes them."""

    def __init__(self, launches: list[Packed]) -> None:
        stages: list[list[Packed]] = []
        for launch in launches:
            if not stages or launch.chunks > 1 or stages[-1][0].chunks > 1:
                stages.append([])
            stages[-1].append(launch)
        table: list[int] = []
        for stage in stages:
            table += stage[0].chunks, len(stage)
            for launch in stage:
                table += launch.function, _address_of(ctypes.c_char_p(launch.words))
        self._held = launches, (numbers := np.array(table, np.int64))
        self._table, self._count = numbers.ctypes.data, len(stages)
        self._threads = threads.worth(max(launch.chunks for launch in launches))
        signature = arguments.split(((0, 0, 0, 0), Function("templates.stages.run_stages"))).signature
        function = compiler.compiled(signature, 1).address
        self._run = threads.shared_out(function, RUN(function))

    def __call__(self) -> None:
        counters = bytearray(self._count * LINE_BYTES)  # Its own, as two threads may replay one graph.
        address = ctypes.addressof(ctypes.c_char.from_buffer(counters))
        self._run(_WORDS.pack(self._table, self._count, address, _GIVE_WAY), 0, self._threads)
