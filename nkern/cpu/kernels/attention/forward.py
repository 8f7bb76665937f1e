"""Attention for many rows. A panel is a Vector of rows, transposed, so that its softmax needs no sum across lanes.

A block of keys is widened into scratch once for all of an item's panels. Both products are the GEMM's register tile.
"""

import math

from numba import njit

from nkern.cpu.kernels.activation import tanh
from nkern.cpu.params.attention import FEW_ROWS, KEYS, MARGIN, Batch, Scoring, Scratch, Shares, Workspace
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry, load_at
from nkern.cpu.primitives.maths import exp_of_negative, log
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.vector import INLINE, clamp_min, where
from nkern.cpu.templates.attention.band import keys_seen
from nkern.cpu.templates.attention.batch import dealt, row_at, tile_at, turns
from nkern.cpu.templates.attention.blocks import (
    add_transposed,
    below,
    fill,
    gather_keys,
    gather_rows,
    opened,
    scatter_rows,
    transpose,
)
from nkern.cpu.templates.attention.mask import mask_panel
from nkern.cpu.templates.attention.paging import is_readable
from nkern.cpu.templates.gemm import add_terms

PEAK, MASS, QUERIES = range(3)
"""The rows of a panel's state. The sums for y follow the queries."""


@njit(**INLINE)
def attend(
    chunk: int, shares: Shares, batch: Batch, scoring: Scoring, q: Line, k: Line, v: Line, y: Line, lse: Line,
    work: Workspace,
) -> None:  # fmt: skip
    work, lanes = opened(work, chunk), work.tile.lanes
    keys, values = below(work.wide, lanes), below(work.wide, lanes + KEYS)
    scores, states = below(work.panels, KEYS).vectors, below(work.panels, 2 * KEYS)
    sums_row = QUERIES + batch.size + MARGIN
    state_rows = sums_row + batch.value_size + MARGIN
    for turn in turns(shares, chunk):
        head, tile = divmod(dealt(shares, chunk, turn), shares.items // batch.kv_heads)
        sequence, first = tile_at(batch, tile, shares.extent)
        last = min(first + shares.extent, sequence.queries * batch.group)
        if first >= last or sequence.queries * batch.group <= FEW_ROWS:
            continue
        low, high = keys_seen(batch, sequence, first, last)
        readable = is_readable(batch, sequence, low, high)

        for top in range(first, last, lanes):
            state = below(states, (top - first) // lanes * state_rows)
            gather_rows(q, batch, sequence, head, top, last, batch.size, work.wide.vectors, lanes)
            transpose(work.wide.pieces, entry(state.pieces, QUERIES, 0), lanes, batch.size, work.square)
            fill(entry(state.vectors, sums_row, 0), batch.value_size + MARGIN, 0.0)
            store(entry(state.vectors, PEAK, 0), 0, -math.inf)
            store(entry(state.vectors, MASS, 0), 0, 0.0 if readable else math.nan)

        for block in range(low - low % KEYS, high if readable else 0, KEYS):
            left, right = max(block, low), min(block + KEYS, high)
            gather_keys(k, batch, sequence, head, left, right, batch.size, keys.vectors, lanes)
            gather_keys(v, batch, sequence, head, left, right, batch.value_size, values.vectors, lanes)
            for top in range(first, last, lanes):
                state, bottom = below(states, (top - first) // lanes * state_rows).vectors, min(top + lanes, last)
                start, stop = keys_seen(batch, sequence, top, bottom)
                start, stop = max(start, left), min(stop, right)
                if start < stop:
                    own_keys, own_values = entry(keys.numbers, start - left, 0), entry(values.numbers, start - left, 0)
                    score(own_keys, entry(state, QUERIES, 0), scores, stop - start, batch.size, scoring, work)
                    mask_panel(scores, scoring.masks, batch, sequence, head, top, bottom, start, stop, work)
                    factor, sums = _weigh(scores, stop - start, state), entry(state, sums_row, 0)
                    add_transposed(work.tile, own_values, scores, stop - start, sums, batch.value_size, factor)

        for top in range(first, last, lanes):
            state, bottom = below(states, (top - first) // lanes * state_rows), min(top + lanes, last)
            _finish(state, below(state, sums_row), batch.value_size, work)
            scatter_rows(work.wide.vectors, y, batch, sequence, head, top, bottom, batch.value_size, lanes)
            for row in range(top, bottom if lse.extra_size else 0):
                store(row_at(lse, batch, sequence, head, row, 1), 0, load_at(PEAK, row - top, 0, state.numbers))


@njit(**INLINE)
def score(keys: Line, queries: Line, scores: Line, count: int, size: int, scoring: Scoring, work: Workspace) -> None:
    """A row of `scores` for each of `count` keys."""
    for first in range(0, count, len(work.tile.rows)):
        totals = add_terms(work.tile.zeros, work.tile, entry(keys, first, 0), queries, 0, size)
        for i in range(len(totals)):
            store(entry(scores, first + i, 0), 0, totals[i] * scoring.scale)
    for j in range(count if scoring.is_capped else 0):
        store(entry(scores, j, 0), 0, capped(load_at(j, 0, 0, scores), scoring.softcap))


@njit(**INLINE)
def capped(scores: Vector, softcap: Vector) -> Vector:
    return softcap * tanh(scores / softcap)


@njit(**INLINE)
def origin(peak: Vector) -> Vector:
    """What to take from scores before `exp`. A row that has seen no key must not work out -inf less -inf."""
    return where(peak == -math.inf, 0.0, peak)


@njit(**INLINE)
def share_of(mass: Vector) -> Vector:
    return where(mass == 0, 0.0, 1 / mass)


@njit(**INLINE)
def log_sum_exp(peak: Vector, mass: Vector) -> Vector:
    return where(mass == 0, -math.inf, peak + log(mass))


@njit(**INLINE)
def _weigh(scores: Line, count: int, state: Line) -> Vector:
    """One step of the online softmax: scores become weights. Earlier sums are to be multiplied by the result."""
    old = peak = load_at(PEAK, 0, 0, state)
    for j in range(count):
        peak = clamp_min(peak, load_at(j, 0, 0, scores))
    base = origin(peak)
    mass, factor = 0 * base, exp_of_negative(old - base)
    for j in range(count):
        weights = exp_of_negative(load_at(j, 0, 0, scores) - base)
        store(entry(scores, j, 0), 0, weights)
        mass += weights
    store(entry(state, PEAK, 0), 0, peak)
    store(entry(state, MASS, 0), 0, factor * load_at(MASS, 0, 0, state) + mass)
    return factor


@njit(**INLINE)
def _finish(state: Scratch, sums: Scratch, size: int, work: Workspace) -> None:
    """Leave y in the first rows of the wide scratch, and lse in the place of the peak."""
    mass = load_at(MASS, 0, 0, state.vectors)
    share = share_of(mass)
    for i in range(size):
        store(entry(sums.vectors, i, 0), 0, load(entry(sums.vectors, i, 0), 0) * share)
    transpose(sums.pieces, work.wide.pieces, size, work.tile.lanes, work.square)
    store(entry(state.vectors, PEAK, 0), 0, log_sum_exp(load_at(PEAK, 0, 0, state.vectors), mass))
