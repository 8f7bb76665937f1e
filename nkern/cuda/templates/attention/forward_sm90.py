"""The forward pass on Hopper. A step's softmax runs while the tensor cores multiply the last step's weights by v."""

from typing import Any

from numba import cuda

from nkern.cuda.params.attention import Schedule, Work
from nkern.cuda.params.mma import Turn
from nkern.cuda.primitives.hopper import settled, wgmma, wgmma_wait, wgmma_wait_previous
from nkern.cuda.primitives.mma import blank, paired
from nkern.cuda.templates.attention.roles import own_rows, worked_out
from nkern.cuda.templates.attention.scores import logits_of
from nkern.cuda.templates.attention.softmax import absorb, decayed, store_results, unseen
from nkern.cuda.templates.pipeline import await_full, next_turn, release


@cuda.jit(device=True, forceinline=True)
def forward(
    work: Work, tile: Turn, step: Turn, schedule: Schedule, held: Any, streamed: Any, _: None, given: Any
) -> Turn:
    q, (k, v), (scoring, shape, results) = held[0], streamed, given
    queries, column, sums = own_rows(await_full(q.pipeline, tile)), work.start, blank(v.sums)
    products = wgmma_wait(wgmma(blank(shape), queries, await_full(k.pipeline, step), k.dotted))
    release(k.pipeline, step.stage)
    logits = logits_of(products, scoring, schedule, work, work.head, column)[0]
    softmax, weights, decay = absorb(unseen(sums), logits, scoring)
    pairs = paired(weights, v.summed)
    while column + schedule.tile_columns < work.stop:
        last, step, column = step, next_turn(k.pipeline, step), column + schedule.tile_columns
        keys, values = await_full(k.pipeline, step), await_full(v.pipeline, last)
        sums, pairs = settled(sums), settled(pairs)
        products = wgmma(products, queries, keys, k.dotted)
        sums = wgmma(sums, pairs, values, v.summed)
        wgmma_wait_previous()
        products = settled(products)
        release(k.pipeline, step.stage)
        logits = logits_of(products, scoring, schedule, work, work.head, column)[0]
        softmax, weights, decay = absorb(softmax, logits, scoring)
        weights = worked_out(weights, v.pipeline, last)
        sums = wgmma_wait(sums)
        release(v.pipeline, last.stage)
        sums, pairs = decayed(sums, decay), paired(weights, v.summed)
    release(q.pipeline, tile.stage)
    sums = wgmma_wait(wgmma(sums, pairs, await_full(v.pipeline, step), v.summed))
    release(v.pipeline, step.stage)
    store_results(results, sums, softmax, scoring, schedule, work)
    return next_turn(k.pipeline, step)
