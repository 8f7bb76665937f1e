"""Attention for sequences of a few rows, with lanes along the channels, and then along a Vector of keys.

The keys are cut into splits for the threads, and `merge` joins those in a fixed order. Each key is read once for a
whole group of heads.
"""

import math

from numba import njit

from nkern.cpu.kernels.attention import capped, log_sum_exp, origin, share_of
from nkern.cpu.params.attention import FEW_ROWS, Batch, Scoring, Scratch, Sequence, Shares, Workspace
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry, load_at
from nkern.cpu.primitives.maths import exp_of_negative
from nkern.cpu.primitives.memory import lanes_between, load, store
from nkern.cpu.primitives.registers import add_outer, lane_sums
from nkern.cpu.primitives.vector import INLINE, clamp_min, filled, fma, lane_max, lane_sum, static_map
from nkern.cpu.templates.attention.band import keys_seen
from nkern.cpu.templates.attention.batch import dealt, row_at, sequence_at, turns
from nkern.cpu.templates.attention.blocks import below, gather_keys, opened, rounded_up
from nkern.cpu.templates.attention.mask import mask_vector
from nkern.cpu.templates.attention.paging import is_readable

PEAK, MASS, SUMS = 0, 1, 16
"""The columns of a row's partial result."""
_LEAST_SPLIT = 128


@njit(**INLINE)
def decode(
    chunk: int, shares: Shares, batch: Batch, scoring: Scoring, q: Line, k: Line, v: Line, partials: Scratch,
    work: Workspace,
) -> None:  # fmt: skip
    """An item has several heads where those lie side by side, so that it reads memory in order."""
    work, lanes = opened(work, chunk), work.tile.lanes
    block, weights, queries = work.wide, below(work.wide, lanes), below(work.wide, lanes + FEW_ROWS)
    for turn in turns(shares, chunk):
        place, split = divmod(dealt(shares, chunk, turn), shares.splits)
        heads, number = divmod(place, batch.count)
        sequence = sequence_at(batch, number)
        rows = sequence.queries * batch.group
        low, high, length = _splits(batch, sequence, shares.splits, lanes)
        low, high = low + split * length, min(low + (split + 1) * length, high)
        if not 0 < rows <= FEW_ROWS or (split > 0 and low >= high):
            continue
        first, last = heads * shares.extent, min((heads + 1) * shares.extent, batch.kv_heads)
        readable = is_readable(batch, sequence, low, high)

        for head in range(first, last):
            for row in range(rows):
                source, query = row_at(q, batch, sequence, head, row, batch.size), (head - first) * rows + row
                for j in range(0, batch.size, lanes):
                    store(entry(queries.vectors, query, 0), j, load(source, j))
                partial = _partial(partials, batch, shares, number, head, row, split)
                for j in range(0, batch.value_size, lanes):
                    store(partial.vectors, SUMS + j, 0.0)
                store(partial.numbers, PEAK, -math.inf)
                store(partial.numbers, MASS, 0.0 if readable else math.nan)

        for start in range(low, high if readable else low, lanes):
            stop = min(start + lanes, high)
            for head in range(first, last):
                gather_keys(k, batch, sequence, head, start, stop, batch.size, block.vectors, lanes)
                for row in range(rows):
                    query, own = entry(queries.pieces, (head - first) * rows + row, 0), below(weights, row)
                    _dots(query, block.pieces, own.pieces, stop - start, batch.size, work.square)
                gather_keys(v, batch, sequence, head, start, stop, batch.value_size, block.vectors, lanes)
                for row in range(rows):
                    own = below(weights, row)
                    scores = load(own.vectors, 0) * scoring.scale
                    scores = capped(scores, scoring.softcap) if scoring.is_capped else scores
                    scores = mask_vector(scores, scoring.mask, batch, sequence, head, row, start, stop)
                    left, right = keys_seen(batch, sequence, row, row + 1)
                    store(own.vectors, 0, lanes_between(left - start, min(right, stop) - start, scores, -math.inf))
                    partial = _partial(partials, batch, shares, number, head, row, split)
                    _add_values(own, block.vectors, stop - start, partial, batch.value_size, lanes)


@njit(**INLINE)
def merge(chunk: int, shares: Shares, batch: Batch, partials: Scratch, y: Line, lse: Line, lanes: int) -> None:
    for turn in turns(shares, chunk):
        head, number = divmod(dealt(shares, chunk, turn), batch.count)
        sequence = sequence_at(batch, number)
        rows = sequence.queries * batch.group
        low, high, length = _splits(batch, sequence, shares.splits, lanes)
        used = min(max((high - low - 1) // length + 1, 1), shares.splits)
        for row in range(rows if rows <= FEW_ROWS else 0):
            own = _partial(partials, batch, shares, number, head, row, 0)
            peak = load(own.numbers, PEAK)
            for split in range(1, used):
                peak = clamp_min(peak, load_at(split, PEAK, 0, own.numbers))
            mass = filled(peak, 0.0)
            for split in range(used):
                factor = exp_of_negative(load_at(split, PEAK, 0, own.numbers) - origin(peak))
                store(entry(own.numbers, split, 0), PEAK, factor)
                mass += factor * load_at(split, MASS, 0, own.numbers)
            for j in range(0, batch.value_size, lanes):
                total = filled(peak, 0.0)
                for split in range(used):
                    total += load_at(split, PEAK, 0, own.numbers) * load_at(split, SUMS + j, 0, own.vectors)
                store(row_at(y, batch, sequence, head, row, batch.value_size), j, total * share_of(mass))
            if lse.extra_size:
                store(row_at(lse, batch, sequence, head, row, 1), 0, log_sum_exp(peak, mass))


@njit(**INLINE)
def _splits(batch: Batch, sequence: Sequence, splits: int, lanes: int) -> tuple[int, int, int]:
    """The range of keys that a sequence sees, and how many go to each split."""
    low, high = keys_seen(batch, sequence, 0, sequence.queries * batch.group)
    return low, high, rounded_up(max((high - low - 1) // splits + 1, _LEAST_SPLIT), lanes)


@njit(**INLINE)
def _partial(partials: Scratch, batch: Batch, shares: Shares, number: int, head: int, row: int, split: int) -> Scratch:
    rows = min(batch.queries * batch.group, FEW_ROWS)
    return below(partials, ((number * batch.kv_heads + head) * rows + row) * shares.splits + split)


@njit(**INLINE)
def _dots(query: Line, keys: Line, dots: Line, count: int, size: int, square: tuple[int, ...]) -> None:
    side = len(square)
    for first in range(0, count, side):
        totals = static_map(_zeros, square, (query,))
        for j in range(0, size, side):
            totals = add_outer(totals, static_map(load_at, square, (j, 0, entry(keys, first, 0))), (load(query, j),))
        store(dots, first, lane_sums(totals))


@njit(**INLINE)
def _zeros(_: int, model: Line) -> Vector:
    return filled(load(model, 0), 0.0)


@njit(**INLINE)
def _add_values(scores: Scratch, values: Line, count: int, partial: Scratch, size: int, lanes: int) -> None:
    """One step of the online softmax for one row."""
    old, found = load(partial.numbers, PEAK), load(scores.vectors, 0)
    peak = filled(old, lane_max(clamp_min(old, found)))
    factor, weights = exp_of_negative(old - origin(peak)), exp_of_negative(found - origin(peak))
    store(scores.vectors, 0, weights)
    store(partial.numbers, PEAK, peak)
    store(partial.numbers, MASS, factor * load(partial.numbers, MASS) + lane_sum(weights))
    for j in range(0, size, lanes):
        total = filled(old, 0.0)
        for key in range(count):
            total = fma(load(scores.numbers, key), load_at(key, j, 0, values), total)
        store(partial.vectors, SUMS + j, factor * load(partial.vectors, SUMS + j) + total)
