"""The templates that walk a batch of sequences: token by token for a shift, and head by head for a scan."""

from typing import Any

import numpy as np
from numba import njit

from nkern.cpu.params.rows import Line
from nkern.cpu.params.scan import Batch, Head, Heads
from nkern.cpu.primitives.lines import entry, own, seek
from nkern.cpu.primitives.memory import reals_at
from nkern.cpu.primitives.vector import INLINE, static_map


@njit(**INLINE)
def integer(address: int, index: int) -> int:
    return np.int64(reals_at(address, np.int32(0))[index])  # type: ignore[return-value]


@njit(**INLINE)
def sequence(table: int | None, length: int, number: int) -> tuple[int, int, int]:
    """Its first row, its length and its slot."""
    if table is None:
        return number * length, length, number
    return integer(table, 4 * number), integer(table, 4 * number + 1), integer(table, 4 * number + 2)


@njit(**INLINE)
def first_chunk(table: int | None, length: int, number: int, size: int) -> int:
    """The number of a sequence's first chunk of `size` tokens: see `VarlenBatch.chunks`."""
    if table is None:
        return number * ((length + size - 1) // size)
    return integer(table, 4 * number) // size + number


@njit(**INLINE)
def mark(marks: int | None, length: int, token: int) -> tuple[int, int]:
    """The slot and the length of the sequence that `token` begins, or -1 and 0."""
    if marks is None:
        return (token // length, length) if token % length == 0 else (-1, 0)
    return integer(marks, 2 * token), integer(marks, 2 * token + 1)


@njit(**INLINE)
def down(line: Line, rows: int) -> Line:
    return entry(line, rows, line.stop)


@njit(**INLINE)
def run_scan(chunk: int, batch: Batch, cut: Heads, kernel: Any, tokens: Any, state: Line, scratch: Any) -> None:
    """Call `kernel(head, state, *tokens)` for each head of each sequence, with `tokens` at its first."""
    for item in range(chunk * cut.share, min((chunk + 1) * cut.share, cut.count * batch.count)):
        index, first, length, slot = _pair(batch, item)
        size = min(cut.size, cut.channels - index * cut.size)
        if length:
            next_index, _, _, next_slot = _pair(batch, item + 1)
            following = seek(state, next_slot, (next_index,), 0).address
            head = Head(length, size, cut.lanes, own(scratch[0], chunk), own(scratch[1], chunk), following)
            kernel(head, seek(state, slot, (index,), size), *static_map(seek, tokens, (first, (index,), size)))


@njit(**INLINE)
def _pair(batch: Batch, item: int) -> tuple[int, int, int, int]:
    """A head and a sequence. A chunk takes a few heads of every sequence, so unequal lengths leave no thread idle."""
    index, number = divmod(item, batch.count)
    first, length, slot = sequence(batch.table, batch.length, number)
    return index, first, length, slot
