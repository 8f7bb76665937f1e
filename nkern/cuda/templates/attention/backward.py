"""The backward pass for any GPU, as two kernels: each sum then belongs to one thread, and none needs atomics."""

from typing import Any

from numba import cuda

from nkern.cuda.params.attention import Rows, Saved, Schedule, Scoring, Staged, Statistics, Work
from nkern.cuda.params.layout import Matrix, ThreadLayout
from nkern.cuda.primitives.cursors import only
from nkern.cuda.primitives.fetching import cp_async_zfill
from nkern.cuda.primitives.layout import moved, over, placed
from nkern.cuda.primitives.mma import blank
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block
from nkern.cuda.primitives.tile import below
from nkern.cuda.templates.attention.gradients import (
    column_statistic,
    query_statistics,
    statistics_of,
    store_gradient,
    weights_of,
)
from nkern.cuda.templates.attention.scores import logits_of
from nkern.cuda.templates.attention.staging import add_weighted, await_fetches, dots, fetch_step, fetch_tile
from nkern.cuda.templates.attention.work import kv_head, next_step, work_of


@cuda.jit(device=True, forceinline=True)
def run_queries(
    schedule: Schedule, scoring: Scoring, shape: Any, q: Staged, grad: Staged, k: Staged, v: Staged, saved: Saved,
    statistics: Statistics, d_q: Rows,
) -> None:  # fmt: skip
    work = work_of(schedule, block_index())
    if work.row >= work.row_stop:
        return
    head, column, sums = kv_head(schedule, work), work.start, blank(k.sums)
    if column < work.stop:
        fetch_tile(q, schedule, work)
        fetch_tile(grad, schedule, work)
        fetch_step(v, schedule, work, head, column)
    lse, delta = query_statistics(saved, statistics, scoring, schedule, work)
    while column < work.stop:
        await_fetches(v)
        fetch_step(k, schedule, work, head, column)
        d_weights = dots(grad, v, shape)
        await_fetches(k)
        if column + schedule.tile_columns < work.stop:
            fetch_step(v, schedule, work, head, column + schedule.tile_columns)
        logits, slope = logits_of(dots(q, k, shape), scoring, schedule, work, work.head, column)
        sums = add_weighted(sums, weights_of(logits, lse, scoring) * slope * (d_weights - delta), k)
        column += schedule.tile_columns
    store_gradient(d_q, sums, scoring.scale, scoring, schedule, work)


@cuda.jit(device=True, forceinline=True)
def run_keys(
    schedule: Schedule, scoring: Scoring, shape: Any, k: Staged, v: Staged, q: Staged, grad: Staged,
    statistics: Statistics, target: Matrix, copying: ThreadLayout, d_k: Rows | None, d_v: Rows | None,
) -> None:  # fmt: skip
    """It steps through the queries of each head of the group in turn. Large heads take a launch for each gradient."""
    work = work_of(schedule, block_index())
    if work.row >= work.row_stop:
        return
    head, column, key_sums, value_sums = work.head * schedule.group.size, work.start, blank(q.sums), blank(grad.sums)
    beyond = head + schedule.group.size if column < work.stop else head
    if head < beyond:
        fetch_tile(k, schedule, work)
        fetch_tile(v, schedule, work)
        _fetch_queries(q, statistics, target, copying, schedule, work, head, column)
    while head < beyond:
        await_fetches(q)
        fetch_step(grad, schedule, work, head, column)
        logits, slope = logits_of(dots(k, q, shape), scoring, schedule, work, head, column)
        weights = weights_of(logits, column_statistic(statistics, shared_memory(), 0), scoring)
        await_fetches(grad)
        if d_k is not None:
            d_weights = dots(v, grad, shape) - column_statistic(statistics, shared_memory(), 1)
            key_sums = add_weighted(key_sums, weights * slope * d_weights, q)
            sync_block()
        head, column = next_step(schedule, work, head, column)
        if head < beyond:
            _fetch_queries(q, statistics, target, copying, schedule, work, head, column)
        if d_v is not None:
            value_sums = add_weighted(value_sums, weights, grad)
    store_gradient(d_k, key_sums, scoring.scale, scoring, schedule, work)
    store_gradient(d_v, value_sums, 1.0, scoring, schedule, work)


@cuda.jit(device=True, forceinline=True)
def _fetch_queries(
    q: Staged, statistics: Statistics, target: Matrix, copying: ThreadLayout, schedule: Schedule, work: Work, head: int,
    column: int,
) -> None:  # fmt: skip
    fetch_step(q, schedule, work, head, column)
    own, source = placed(copying.columns, column), over(statistics_of(statistics, work, head, column), copying, 0, 0)
    wanted = only(source, below(own.steps, work.stop - own.first))
    cp_async_zfill(wanted, over(moved(target, shared_memory()), copying, 0, 0))
