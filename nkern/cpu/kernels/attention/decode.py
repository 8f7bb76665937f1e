"""Attention for sequences of a few rows, which reads keys and values in place, with lanes along the channels.

The keys are cut into splits for the threads, and `merge` joins those in a fixed order. Each key is read once for a
whole group of heads.
"""

import math
from typing import Any

from numba import njit

from nkern.cpu.kernels.attention.forward import capped, log_sum_exp, origin, share_of
from nkern.cpu.params.attention import FEW_ROWS, Batch, Scoring, Scratch, Sequence, Shares, Workspace
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry, followed_at, load_at, shifted
from nkern.cpu.primitives.maths import exp_of_negative
from nkern.cpu.primitives.memory import lanes_between, load, prefetch, store
from nkern.cpu.primitives.registers import add_outer
from nkern.cpu.primitives.vector import INLINE, clamp_min, filled, fma, lane_max, lane_sum, static_map
from nkern.cpu.templates.attention.band import keys_seen
from nkern.cpu.templates.attention.batch import dealt, line_at, row_at, sequence_at, turns
from nkern.cpu.templates.attention.blocks import below, opened, rounded_up
from nkern.cpu.templates.attention.mask import mask_vector
from nkern.cpu.templates.attention.paging import is_readable, run_at
from nkern.cpu.templates.matmul import clamped

PEAK, MASS, FACTOR, SUMS = 0, 1, 2, 16
"""The columns of a row's partial result. The factor is what its sums are next to be multiplied by."""
_FEW_KEYS = 0, 1, 2, 3
_AHEAD_BYTES = 8192
_LEAST_SPLIT = 128


@njit(**INLINE)
def decode(
    chunk: int, shares: Shares, batch: Batch, scoring: Scoring, q: Line, k: Line, v: Line, partials: Scratch,
    work: Workspace,
) -> None:  # fmt: skip
    """An item has several heads where those lie side by side, so that it reads memory in order."""
    work, lanes = opened(work, chunk), work.tile.lanes
    for turn in turns(shares, chunk):
        place, split = divmod(dealt(shares, chunk, turn), shares.splits)
        run, number = divmod(place, batch.count)
        sequence = sequence_at(batch, number)
        rows = sequence.queries * batch.group
        low, high, length = _splits(batch, sequence, shares.splits, lanes)
        low, high = low + split * length, min(low + (split + 1) * length, high)
        if not 0 < rows <= FEW_ROWS or (split > 0 and low >= high):
            continue
        heads = run * shares.extent, min((run + 1) * shares.extent, batch.kv_heads)
        count, readable = (heads[1] - heads[0]) * rows, is_readable(batch, sequence, low, high)
        queries, weights, sums = work.wide.vectors, below(work.wide, count), entry(work.wide.vectors, 2 * count, 0)

        for i in range(count):
            head, row = heads[0] + i // rows, i % rows
            partial = _partial(partials, batch, shares, number, head, row, split)
            for j in range(0, batch.size, lanes):
                store(entry(queries, i, 0), j, load(row_at(q, batch, sequence, head, row, batch.size), j))
            for j in range(0, batch.value_size, lanes):
                store(partial.vectors, SUMS + j, 0.0)
                store(entry(sums, i, 0), j, 0.0)
            store(partial.numbers, PEAK, -math.inf)
            store(partial.numbers, MASS, 0.0 if readable else math.nan)

        for start in range(low, high if readable else low, lanes):
            stop = min(start + lanes, high)
            _along_keys(_dot, k, batch, sequence, heads, start, stop, batch.size, queries, weights.numbers, lanes)
            for i in range(count):
                head, row = heads[0] + i // rows, i % rows
                scores = load_at(i, 0, 0, weights.vectors) * scoring.scale
                scores = capped(scores, scoring.softcap) if scoring.is_capped else scores
                scores = mask_vector(scores, scoring.masks, batch, sequence, head, row, start, stop)
                left, right = keys_seen(batch, sequence, row, row + 1)
                own = entry(weights.vectors, i, 0)
                store(own, 0, lanes_between(left - start, min(right, stop) - start, scores, -math.inf))
                _weigh(own, _partial(partials, batch, shares, number, head, row, split).numbers)
            _along_keys(_add, v, batch, sequence, heads, start, stop, batch.value_size, sums, weights.numbers, lanes)
            for i in range(count):
                partial = _partial(partials, batch, shares, number, heads[0] + i // rows, i % rows, split)
                for j in range(0, batch.value_size, lanes):
                    before = load(partial.numbers, FACTOR) * load(partial.vectors, SUMS + j)
                    store(partial.vectors, SUMS + j, before + load_at(i, j, 0, sums))
                    store(entry(sums, i, 0), j, 0.0)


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
                store(entry(own.numbers, split, 0), FACTOR, factor)
                mass += factor * load_at(split, MASS, 0, own.numbers)
            for j in range(0, batch.value_size, lanes):
                total = filled(peak, 0.0)
                for split in range(used):
                    total += load_at(split, FACTOR, 0, own.numbers) * load_at(split, SUMS + j, 0, own.vectors)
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
def _along_keys(
    step: Any, array: Line, batch: Batch, sequence: Sequence, heads: tuple[int, int], start: int, stop: int, size: int,
    channels: Line, numbers: Line, lanes: int,
) -> None:  # fmt: skip
    """Call `step` for a few of these keys of k or v at a time, and each row that reads them, with its scratch."""
    key, rows = start, sequence.queries * batch.group
    ahead = (_AHEAD_BYTES // ((heads[1] - heads[0]) * size * array.step * len(_FEW_KEYS)) + 1) * len(_FEW_KEYS)
    while key < stop:
        page, first, count = run_at(batch, sequence, key, min(key + len(_FEW_KEYS), stop))
        later = run_at(batch, sequence, min(key + ahead, sequence.keys - 1), stop)
        distance = (later[0] - page) * array.jumps[0] + (later[1] - first) * array.pitch
        places = static_map(clamped, _FEW_KEYS, (0, count))
        for head in range(heads[0], heads[1]):
            run = followed_at(line_at(array, page, first, head, size), distance)
            for i in range((head - heads[0]) * rows, (head - heads[0] + 1) * rows):
                own = shifted(entry(numbers, i, 0), (key - start) * numbers.step, 0)
                step(run, places, count, entry(channels, i, 0), own, lanes)
        key += count


@njit(**INLINE)
def _read(place: int, j: int, run: Line) -> Vector:
    """It also fetches a later key, whose page the processor could not foresee."""
    prefetch(entry(run, place, 0), j)
    return load_at(place, j, run.stop, run)


@njit(**INLINE)
def _dot(keys: Line, places: tuple[int, ...], count: int, query: Line, dots: Line, lanes: int) -> None:
    """Those past `count` are overwritten later, or hidden."""
    zero = filled(load(query, 0), 0.0)
    totals = zero, zero, zero, zero
    for j in range(0, keys.stop, lanes):
        totals = add_outer(totals, static_map(_read, places, (j, keys)), (load(query, j),))
    found = static_map(lane_sum, totals, ())
    for n in range(len(found)):
        store(dots, n, found[n])


@njit(**INLINE)
def _add(values: Line, places: tuple[int, ...], count: int, sums: Line, weights: Line, lanes: int) -> None:
    for j in range(0, values.stop, lanes):
        total, found = load(sums, j), static_map(_read, places, (j, values))
        for n in range(len(found)):
            if n < count:
                total = fma(load(weights, n), found[n], total)
        store(sums, j, total)


@njit(**INLINE)
def _weigh(scores: Line, partial: Line) -> None:
    """One step of the online softmax for one row: scores become weights."""
    old, found = load(partial, PEAK), load(scores, 0)
    peak = filled(old, lane_max(clamp_min(old, found)))
    factor, weights = exp_of_negative(old - origin(peak)), exp_of_negative(found - origin(peak))
    store(scores, 0, weights)
    store(partial, PEAK, peak)
    store(partial, FACTOR, factor)
    store(partial, MASS, factor * load(partial, MASS) + lane_sum(weights))
