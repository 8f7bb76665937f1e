"""Writes new keys and values to their pages."""

import numpy as np
from numba import njit

from nkern.cpu.params.attention import Batch, Shares
from nkern.cpu.params.rows import Line
from nkern.cpu.primitives.memory import move, reals_at
from nkern.cpu.primitives.vector import INLINE
from nkern.cpu.templates.attention.batch import dealt, line_at, sequence_at, turns
from nkern.cpu.templates.attention.paging import has_bad_length, run_at


@njit(**INLINE)
def append_kv(
    chunk: int, shares: Shares, batch: Batch, k: Line, v: Line, k_pages: Line, v_pages: Line, lanes: int
) -> None:
    for turn in turns(shares, chunk):
        sequence = sequence_at(batch, dealt(shares, chunk, turn))
        if has_bad_length(batch, sequence):
            continue
        for token in range(min(sequence.queries, batch.paging.capacity - sequence.keys)):
            page, row, _ = run_at(batch, sequence, sequence.keys + token, 0)
            for head in range(batch.kv_heads if 0 <= page < batch.paging.pages else 0):
                new = sequence.entry, sequence.first + token, head
                _move_row(line_at(k, *new, batch.size), line_at(k_pages, page, row, head, batch.size), lanes)
                _move_row(
                    line_at(v, *new, batch.value_size), line_at(v_pages, page, row, head, batch.value_size), lanes
                )
        lengths = batch.paging.lengths
        address, length = lengths.address + sequence.slot * lengths.pitch, sequence.keys + sequence.queries
        if lengths.size == 4:
            reals_at(address, np.int32(0))[0] = length
        else:
            reals_at(address, np.int64(0))[0] = length


@njit(**INLINE)
def _move_row(source: Line, target: Line, lanes: int) -> None:
    for j in range(0, source.stop, lanes):
        move(source, target, j)
