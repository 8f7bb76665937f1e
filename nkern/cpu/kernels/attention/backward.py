"""Attention's gradients in one pass, with each panel of rows meeting each block of keys as in the forward kernel.

An item takes every `splits`-th panel of a head of k, and adds to partial sums of d_k and d_v that are its own.
"""

import math

from numba import njit

from nkern.cpu.kernels.attention.forward import score
from nkern.cpu.params.attention import KEYS, MARGIN, Batch, Gradients, Scoring, Sequence, Shares, Workspace
from nkern.cpu.params.matmul import RegisterTile
from nkern.cpu.params.rows import Line
from nkern.cpu.primitives.lines import entry, load_at, shifted
from nkern.cpu.primitives.maths import exp
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.vector import INLINE, filled, lane_sum, where
from nkern.cpu.templates.attention.band import keys_seen
from nkern.cpu.templates.attention.batch import dealt, line_at, row_at, sequence_at, turns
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
from nkern.cpu.templates.gemm import add_terms

LSE, DELTA, QUERIES = range(3)
"""The rows of a panel's state. The gradient of y and the sums for d_q follow the queries."""


@njit(**INLINE)
def attend_bwd(
    chunk: int, shares: Shares, batch: Batch, scoring: Scoring, q: Line, k: Line, v: Line, y: Line, lse: Line,
    gradients: Gradients, work: Workspace,
) -> None:  # fmt: skip
    work, lanes, size, value_size = opened(work, chunk), work.tile.lanes, batch.size, batch.value_size
    queries, grads = below(work.wide, lanes), below(work.wide, 2 * lanes)
    keys, values = below(work.wide, 3 * lanes), below(work.wide, 3 * lanes + KEYS)
    weights, d_scores, state = below(work.panels, KEYS), below(work.panels, 2 * KEYS), below(work.panels, 3 * KEYS)
    query_panel = below(state, QUERIES)
    grad_panel = below(query_panel, size + MARGIN)
    d_q = below(grad_panel, value_size + MARGIN)
    for turn in turns(shares, chunk):
        place, split = divmod(dealt(shares, chunk, turn), shares.splits)
        head, number = divmod(place, batch.count)
        sequence = sequence_at(batch, number)
        d_k = _cleared(gradients.d_k, sequence, head, split, size, lanes)
        d_v = _cleared(gradients.d_v, sequence, head, split, value_size, lanes)
        rows = sequence.queries * batch.group
        for top in range(split * lanes, rows, shares.splits * lanes):
            bottom = min(top + lanes, rows)
            gather_rows(q, batch, sequence, head, top, bottom, size, queries.vectors, lanes)
            gather_rows(gradients.grad, batch, sequence, head, top, bottom, value_size, grads.vectors, lanes)
            transpose(queries.pieces, query_panel.pieces, lanes, size, work.square)
            transpose(grads.pieces, grad_panel.pieces, lanes, value_size, work.square)
            _statistics(state.numbers, grads.vectors, y, lse, gradients.grad_lse, batch, sequence, head, top, lanes)
            fill(d_q.vectors, size + MARGIN, 0.0)

            low, high = keys_seen(batch, sequence, top, bottom)
            for start in range(low, high, KEYS):
                stop = min(start + KEYS, high)
                count = stop - start
                gather_keys(k, batch, sequence, head, start, stop, size, keys.vectors, lanes)
                gather_keys(v, batch, sequence, head, start, stop, value_size, values.vectors, lanes)
                score(keys.numbers, query_panel.vectors, weights.vectors, count, size, scoring, work)
                _slopes(values.numbers, grad_panel.vectors, weights.vectors, d_scores.vectors, state.vectors, count,
                        value_size, scoring, work.tile)  # fmt: skip
                mask_panel(weights.vectors, scoring.masks, batch, sequence, head, top, bottom, start, stop, work)
                _weigh(weights.vectors, d_scores.vectors, state.vectors, count)
                one = filled(scoring.scale, 1.0)
                add_transposed(work.tile, keys.numbers, d_scores.vectors, count, d_q.vectors, size, one)
                _add_to_keys(work.tile, d_scores.numbers, queries.vectors, bottom - top, entry(d_k, start, size), count)
                _add_to_keys(
                    work.tile, weights.numbers, grads.vectors, bottom - top, entry(d_v, start, value_size), count
                )

            transpose(d_q.pieces, work.wide.pieces, size, lanes, work.square)
            scatter_rows(work.wide.vectors, gradients.d_q, batch, sequence, head, top, bottom, size, lanes)


@njit(**INLINE)
def _cleared(partials: Line, sequence: Sequence, head: int, split: int, size: int, lanes: int) -> Line:
    """An item's partial sums, from its first key."""
    own = line_at(shifted(partials, split * partials.jumps[2], 0), sequence.entry, sequence.first, head, size)
    for key in range(sequence.keys):
        for j in range(0, size, lanes):
            store(entry(own, key, size), j, 0.0)
    return own


@njit(**INLINE)
def _statistics(
    state: Line, grads: Line, y: Line, lse: Line, grad_lse: Line, batch: Batch, sequence: Sequence, head: int, top: int,
    lanes: int,
) -> None:  # fmt: skip
    """For a row that sees no key, +inf in the place of lse makes every weight 0."""
    for i in range(lanes):
        row = min(top + i, sequence.queries * batch.group - 1)
        found = load(row_at(lse, batch, sequence, head, row, 1), 0)
        store(entry(state, LSE, 0), i, where(found == -math.inf, math.inf, found))
        products = filled(found, 0.0)
        for j in range(0, batch.value_size, lanes):
            products += load_at(i, j, 0, grads) * load(row_at(y, batch, sequence, head, row, batch.value_size), j)
        delta = filled(found, lane_sum(products))
        if grad_lse.extra_size:
            delta -= load(row_at(grad_lse, batch, sequence, head, row, 1), 0)
        store(entry(state, DELTA, 0), i, delta)


@njit(**INLINE)
def _slopes(
    values: Line, grads: Line, scores: Line, slopes: Line, state: Line, count: int, size: int, scoring: Scoring,
    tile: RegisterTile,
) -> None:  # fmt: skip
    """The gradient of each `q . k`, but for the factor of its weight."""
    for first in range(0, count, len(tile.rows)):
        totals = add_terms(tile.zeros, tile, entry(values, first, 0), grads, 0, size)
        for i in range(len(totals)):
            store(entry(slopes, first + i, 0), 0, (totals[i] - load_at(DELTA, 0, 0, state)) * scoring.scale)
    for j in range(count if scoring.is_capped else 0):
        ratio = load_at(j, 0, 0, scores) / scoring.softcap
        store(entry(slopes, j, 0), 0, load_at(j, 0, 0, slopes) * (1 - ratio * ratio))


@njit(**INLINE)
def _weigh(scores: Line, slopes: Line, state: Line, count: int) -> None:
    lse = load_at(LSE, 0, 0, state)
    for j in range(count):
        weights = exp(load_at(j, 0, 0, scores) - lse)
        store(entry(scores, j, 0), 0, weights)
        store(entry(slopes, j, 0), 0, weights * load_at(j, 0, 0, slopes))


@njit(**INLINE)
def _add_to_keys(tile: RegisterTile, numbers: Line, rows: Line, terms: int, sums: Line, count: int) -> None:
    """`sums += numbers @ rows`, for `count` keys."""
    for j in range(0, sums.stop, tile.lanes):
        for first in range(0, count, len(tile.rows)):
            totals = add_terms(tile.zeros, tile, entry(numbers, first, 0), shifted(rows, j * rows.step, 0), 0, terms)
            for i in range(len(totals)):
                if first + i < count:
                    line = entry(sums, first + i, sums.stop)
                    store(line, j, load(line, j) + totals[i])
