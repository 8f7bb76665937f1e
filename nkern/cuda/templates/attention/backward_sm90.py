"""The two kernels of the backward pass on Hopper. The weights are worked out while their gradients are multiplied."""

from typing import Any

from numba import cuda

from nkern.cuda.params.attention import Schedule, Work
from nkern.cuda.params.mma import Turn
from nkern.cuda.primitives.hopper import settled, wgmma, wgmma_wait, wgmma_wait_previous
from nkern.cuda.primitives.mma import blank, paired
from nkern.cuda.templates.attention.gradients import column_statistic, query_statistics, store_gradient, weights_of
from nkern.cuda.templates.attention.roles import own_rows, worked_out
from nkern.cuda.templates.attention.scores import logits_of
from nkern.cuda.templates.attention.work import next_step
from nkern.cuda.templates.pipeline import await_full, next_turn, release


@cuda.jit(device=True, forceinline=True)
def by_queries(
    work: Work, tile: Turn, step: Turn, schedule: Schedule, held: Any, streamed: Any, _: None, given: Any
) -> Turn:
    (q, grad), (k, v), (scoring, shape, saved, statistics, d_q) = held, streamed, given
    lse, delta = query_statistics(saved, statistics, scoring, schedule, work)
    queries, grads = own_rows(await_full(q.pipeline, tile)), own_rows(await_full(grad.pipeline, tile))
    column, sums = work.start, blank(k.sums)
    while column < max(work.stop, work.start + 1):
        keys, values = await_full(k.pipeline, step), await_full(v.pipeline, step)
        products = wgmma(blank(shape), queries, keys, k.dotted)
        d_weights = wgmma(blank(shape), grads, values, v.dotted)
        wgmma_wait_previous()
        logits, slope = logits_of(settled(products), scoring, schedule, work, work.head, column)
        weights = worked_out(weights_of(logits, lse, scoring) * slope, k.pipeline, step)
        d_weights = wgmma_wait(d_weights)
        release(v.pipeline, step.stage)
        column += schedule.tile_columns
        if column >= work.stop:
            release(q.pipeline, tile.stage)
            release(grad.pipeline, tile.stage)
        sums = wgmma_wait(wgmma(sums, paired(weights * (d_weights - delta), k.summed), keys, k.summed))
        release(k.pipeline, step.stage)
        step = next_turn(k.pipeline, step)
    store_gradient(d_q, sums, scoring.scale, scoring, schedule, work)
    return step


@cuda.jit(device=True, forceinline=True)
def by_keys(
    work: Work, tile: Turn, step: Turn, schedule: Schedule, held: Any, streamed: Any, piped: Any,
    given: Any,
) -> Turn:  # fmt: skip
    (k, v), (q, grad), (statistics, pipeline), (scoring, shape, d_k, d_v) = held, streamed, piped, given
    keys, values = own_rows(await_full(k.pipeline, tile)), own_rows(await_full(v.pipeline, tile))
    head, column, key_sums, value_sums = work.head * schedule.group.size, work.start, blank(q.sums), blank(grad.sums)
    while head < (work.head + 1) * schedule.group.size:
        queries, grads = await_full(q.pipeline, step), await_full(grad.pipeline, step)
        products = wgmma(blank(shape), keys, queries, q.dotted)
        d_weights = wgmma(blank(shape), values, grads, grad.dotted)
        memory = await_full(pipeline, step)
        wgmma_wait_previous()
        logits, slope = logits_of(settled(products), scoring, schedule, work, head, column)
        weights = worked_out(weights_of(logits, column_statistic(statistics, memory, 0), scoring), q.pipeline, step)
        d_weights = wgmma_wait(d_weights) - column_statistic(statistics, memory, 1)
        d_scores = settled(paired(weights * slope * d_weights, q.summed))
        release(pipeline, step.stage)
        value_sums = wgmma(value_sums, paired(weights, grad.summed), grads, grad.summed)
        key_sums = wgmma(key_sums, d_scores, queries, q.summed)
        key_sums = wgmma_wait(key_sums)
        value_sums = settled(value_sums)
        release(grad.pipeline, step.stage)
        release(q.pipeline, step.stage)
        step = next_turn(q.pipeline, step)
        head, column = next_step(schedule, work, head, column)
    release(k.pipeline, tile.stage)
    release(v.pipeline, tile.stage)
    store_gradient(d_k, key_sums, scoring.scale, scoring, schedule, work)
    store_gradient(d_v, value_sums, 1.0, scoring, schedule, work)
    return step
