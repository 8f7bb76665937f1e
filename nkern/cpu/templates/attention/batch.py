"""Which sequence a piece of work belongs to, and where its rows lie. Row r is query r // group, in head r % group."""

import numpy as np
from numba import njit

from nkern.cpu.params.attention import Batch, Indices, Sequence, Shares
from nkern.cpu.params.rows import Line
from nkern.cpu.primitives.lines import shifted
from nkern.cpu.primitives.memory import reals_at
from nkern.cpu.primitives.vector import INLINE


@njit(**INLINE)
def index_at(indices: Indices, row: int, column: int) -> int:
    address = indices.address + row * indices.pitch + column * indices.step
    if indices.size == 4:
        return np.int64(reals_at(address, np.int32(0))[0])  # type: ignore[return-value]
    return reals_at(address, np.int64(0))[0]


@njit(**INLINE)
def sequence_at(batch: Batch, number: int) -> Sequence:
    entry, first, queries, keys, slot = number, 0, batch.queries, batch.keys, number
    if batch.sequences.size:
        entry, first, slot = 0, index_at(batch.sequences, number, 0), index_at(batch.sequences, number, 2)
        queries = keys = index_at(batch.sequences, number, 1)
    if batch.paging.lengths.size:
        keys = index_at(batch.paging.lengths, slot, 0)
    return Sequence(entry, first, queries, keys, slot)


@njit(**INLINE)
def tile_at(batch: Batch, tile: int, height: int) -> tuple[Sequence, int]:
    """The sequence of a tile of rows, and the tile's first row, which in a packed batch may be past the last."""
    if not batch.sequences.size:
        number, tile = divmod(tile, (batch.queries * batch.group - 1) // height + 1)
        return sequence_at(batch, number), tile * height
    low, high, start = 0, batch.count, 0
    while high - low > 1:
        middle = (low + high) // 2
        first = index_at(batch.sequences, middle, 0) * batch.group // height + middle
        low, high, start = (middle, high, first) if first <= tile else (low, middle, start)
    return sequence_at(batch, low), (tile - start) * height


@njit(**INLINE)
def dealt(shares: Shares, chunk: int, turn: int) -> int:
    """A thread's item in this turn. Dealing back and forth evens out the growing tiles of a causal mask."""
    return turn * shares.chunks + (shares.chunks - 1 - chunk if turn % 2 else chunk)


@njit(**INLINE)
def turns(shares: Shares, chunk: int) -> range:
    whole = shares.items // shares.chunks
    return range(whole + (dealt(shares, chunk, whole) < shares.items))


@njit(**INLINE)
def line_at(array: Line, entry: int, token: int, head: int, stop: int) -> Line:
    return shifted(array, entry * array.jumps[0] + token * array.pitch + head * array.jumps[1], stop)


@njit(**INLINE)
def row_at(array: Line, batch: Batch, sequence: Sequence, kv_head: int, row: int, stop: int) -> Line:
    query, head = divmod(row, batch.group)
    return line_at(array, sequence.entry, sequence.first + query, kv_head * batch.group + head, stop)
