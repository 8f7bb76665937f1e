"""Runs a graph's launches inside one parallel loop, which would cost microseconds to start for each.

A stage is one launch of several chunks, or a run of launches of one chunk each. Threads claim its chunks as they come,
and wait only for chunks that another has begun. So any number of threads will do, side by side or one after another.
"""

import numpy as np
from numba import njit

from nkern.cpu.primitives.control import call_at, count_at, count_up, pause
from nkern.cpu.primitives.memory import LINE_BYTES, reals_at
from nkern.cpu.primitives.vector import INLINE

_SPINS = 1000  # Some tens of microseconds. After those, the thread that is awaited may be one that lacks a core.


@njit(**INLINE)
def run_stages(thread: int, address: int, count: int, counters: int, give_way: int) -> None:
    """At `address`, each stage has its numbers of chunks and of launches, and then each launch's function and words.

    `counters` is a cache line of zeros for each stage. `give_way` is the system's function to let another thread run.
    """
    table, start = reals_at(address, np.int64(0)), 0
    for stage in range(count):
        chunks, stop = table[start], start + 2 + 2 * table[start + 1]
        claimed = counters + stage * LINE_BYTES
        finished = claimed + 8
        chunk = count_up(claimed)
        while chunk < chunks:
            for launch in range(start + 2, stop, 2):
                call_at(table[launch], (table[launch + 1], chunk, chunk + 1))
            count_up(finished)
            chunk = count_up(claimed)
        spins = 0
        while count_at(finished) < chunks:
            spins += 1
            if spins < _SPINS:
                pause()
            else:
                call_at(give_way, ())
        start = stop
