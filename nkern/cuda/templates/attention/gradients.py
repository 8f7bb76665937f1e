"""What the backward kernels share: each query's statistics, and the weights that are worked out again from them."""

import math
from typing import Any

from numba import cuda

from nkern.core.polynomials import LOG2_E
from nkern.cuda.params.attention import Rows, Saved, Schedule, Scoring, Statistics, Work
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.cursors import only, shifted
from nkern.cuda.primitives.layout import at, moved, placed, single
from nkern.cuda.primitives.maths import exp2, fma, plus
from nkern.cuda.primitives.memory import load, load_or, store
from nkern.cuda.primitives.mma import store_accumulator
from nkern.cuda.primitives.reductions import across_warp
from nkern.cuda.primitives.threads import thread_index
from nkern.cuda.primitives.tile import as_row, below, cut, filled, reduced, rows_like, static_map, where
from nkern.cuda.templates.attention.rows import cursor_of


@cuda.jit(device=True, forceinline=True)
def query_statistics(
    saved: Saved, statistics: Statistics, scoring: Scoring, schedule: Schedule, work: Work
) -> tuple[Tile, Tile]:
    """The lse, as `weights_of` takes it, and the delta of this thread's rows. Both are stored, for the whole tile."""
    rows = scoring.layout.rows
    lse_at, grad_lse_at = static_map(cursor_of, (saved.lse, saved.grad_lse), (schedule, work, rows, 0))
    lse = load(lse_at)
    delta = filled(lse, 0.0)
    for column in range(0, saved.width, saved.span):
        grad, y = static_map(cursor_of, (saved.grad, saved.y), (schedule, work, rows, column))
        delta += reduced(plus, cut(rows_like(load(grad) * load(y), lse), 1))
    delta = across_warp(delta, QUAD, plus) - load_or(grad_lse_at, 0.0)
    lse = where(lse == -math.inf, math.inf, lse if scoring.exact else lse * LOG2_E)
    own, matrix = placed(rows, 0), statistics_of(statistics, work, work.head, work.row)
    target = only(
        at(matrix, single(0), own), below(own.steps, schedule.tile_rows - own.first) & (thread_index() % QUAD == 0)
    )
    store(target, lse)
    store(shifted(target, matrix.pitch), delta)
    return lse, delta


@cuda.jit(device=True, forceinline=True)
def statistics_of(statistics: Statistics, work: Work, head: int, query: int) -> Matrix:
    """From this query of the work's sequence on."""
    matrix, sequence = statistics.matrix, work.sequence
    query += (sequence.first // statistics.tile_rows + sequence.number) * statistics.tile_rows
    return moved(matrix, sequence.batch * matrix.jumps[0] + head * matrix.jumps[1] + query * matrix.step)


@cuda.jit(device=True, forceinline=True)
def column_statistic(statistics: Statistics, memory: int, row: int) -> Tile:
    """Of this thread's columns, from shared memory: row 0 is the lse, and row 1 the delta."""
    return as_row(load(at(moved(statistics.shared, memory), single(row), placed(statistics.pairs, 0))))


@cuda.jit(device=True, forceinline=True)
def weights_of(logits: Tile, lse: Tile, scoring: Scoring) -> Tile:
    return exp2((logits - lse) * scoring.factor if scoring.exact else fma(logits, scoring.factor, -lse))


@cuda.jit(device=True, forceinline=True)
def store_gradient(
    result: Rows | None, sums: Tile, scale: Any, scoring: Scoring, schedule: Schedule, work: Work
) -> None:
    if result is not None:
        store_accumulator(cursor_of(result, schedule, work, scoring.layout.rows, 0), sums * scale)
