"""The forward pass for any GPU. A block takes one work tile, and fetches each of k and v while it uses the other."""

from typing import Any

from numba import cuda

from nkern.cuda.params.attention import Results, Schedule, Scoring, Staged
from nkern.cuda.primitives.mma import blank
from nkern.cuda.primitives.threads import block_index
from nkern.cuda.templates.attention.scores import logits_of
from nkern.cuda.templates.attention.softmax import absorb, decayed, store_results, unseen
from nkern.cuda.templates.attention.staging import add_weighted, await_fetches, dots, fetch_step, fetch_tile
from nkern.cuda.templates.attention.work import kv_head, work_of


@cuda.jit(device=True, forceinline=True)
def run_forward(
    schedule: Schedule, scoring: Scoring, shape: Any, q: Staged, k: Staged, v: Staged, results: Results
) -> None:
    work = work_of(schedule, block_index())
    if work.row >= work.row_stop:
        return
    head, column, sums = kv_head(schedule, work), work.start, blank(v.sums)
    softmax = unseen(sums)
    if column < work.stop:
        fetch_tile(q, schedule, work)
        fetch_step(k, schedule, work, head, column)
    while column < work.stop:
        await_fetches(k)
        fetch_step(v, schedule, work, head, column)
        logits = logits_of(dots(q, k, shape), scoring, schedule, work, work.head, column)[0]
        await_fetches(v)
        column += schedule.tile_columns
        if column < work.stop:
            fetch_step(k, schedule, work, head, column)
        softmax, weights, decay = absorb(softmax, logits, scoring)
        sums = add_weighted(decayed(sums, decay), weights, v)
    store_results(results, sums, softmax, scoring, schedule, work)
