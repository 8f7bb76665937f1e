"""The keys that a causal mask or a window leaves to a range of rows."""

import math

from numba import njit

from nkern.cpu.params.attention import Batch, Sequence
from nkern.cpu.params.rows import Line
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.memory import lanes_between, load, store
from nkern.cpu.primitives.vector import INLINE


@njit(**INLINE)
def keys_seen(batch: Batch, sequence: Sequence, top: int, bottom: int) -> tuple[int, int]:
    """From the first key that any of these rows sees, to the last."""
    offset = sequence.keys - sequence.queries
    start = max(offset + top // batch.group - batch.before, 0)
    return start, max(min(offset + (bottom - 1) // batch.group + batch.after + 1, sequence.keys), start)


@njit(**INLINE)
def hide(scores: Line, batch: Batch, sequence: Sequence, top: int, bottom: int, start: int, stop: int) -> None:
    """Make -inf of a panel's scores outside the band. It has a row for each of these keys."""
    for key in range(start, stop):
        query = key - (sequence.keys - sequence.queries)
        low, high = (query - batch.after) * batch.group, (query + batch.before + 1) * batch.group
        if low > top or high < bottom:
            line = entry(scores, key - start, 0)
            store(line, 0, lanes_between(low - top, high - top, load(line, 0), -math.inf))
