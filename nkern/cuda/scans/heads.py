"""The time mixes that keep a matrix for each head. A block holds one in registers for the whole of a sequence."""

from typing import Any

from nkern.cuda.cursors import only
from nkern.cuda.maths import exp, plus
from nkern.cuda.memory import load, regrouped, store
from nkern.cuda.products.places import moved, over, selected
from nkern.cuda.products.records import Job, Matrix
from nkern.cuda.records import Tile
from nkern.cuda.reductions import across_warp
from nkern.cuda.scans.places import ending, sequence_job
from nkern.cuda.scans.records import VALUES, Batch, Head, Vector
from nkern.cuda.threads import block_index, shared_memory, sync_block, thread_index
from nkern.cuda.tile import carried, cut, each, inlined, relaned


@inlined
def time_mix_v6(head: Head, state: Tile, v: Tile, r: Tile, k: Tile, decay: Tile, first: Tile) -> tuple[Tile, Tile]:
    added = k * v
    return _over_keys(head, r * (first * added + state)), decay * state + added


@inlined
def time_mix_v7(head: Head, state: Tile, v: Tile, r: Tile, k: Tile, decay: Tile, a: Tile, b: Tile) -> tuple[Tile, Tile]:
    state = b * _over_keys(head, a * state) + (decay * state + k * v)
    return _over_keys(head, r * state), state


@inlined
def factor(log_decay: Tile, _: Tile) -> Tile:
    return exp(log_decay)


@inlined
def _over_keys(head: Head, terms: Tile) -> Tile:
    rows = cut(terms, 1)
    return across_warp(carried(_add, rows[1:], rows[0], ()), head.sharers, plus)


@inlined
def _add(term: Tile, total: Tile) -> Tile:
    return term + total


@inlined
def run_heads(batch: Batch, head: Head, kernel: Any, vectors: Any, state: Matrix, y: Matrix) -> None:
    """Call `kernel(head, state, v, *others)` for each token. A state's runs are keys, and its lanes are values."""
    job = sequence_job(batch, block_index())
    if job.start == job.stop:
        return
    place, ahead = over(selected(state, job), head.state, 0, 0), each(_fetched, vectors, (head, job, job.start))
    held, buffer = relaned(load(place), VALUES), 0
    for first in range(job.start, job.stop, head.tokens):
        memory, buffer = shared_memory() + buffer, head.buffer_bytes - buffer
        each(_staged, ahead, (head, memory))
        ahead = each(_fetched, vectors, (head, job, first + head.tokens))
        sync_block()
        for step in range(min(job.stop - first, head.tokens)):
            v = relaned(_read(vectors[0], memory, step), VALUES)
            result, held = kernel(head, held, v, *each(_by_key, vectors[1:], (memory, step)))
            target = only(over(selected(y, job), head.y, first + step, 0), thread_index() % head.sharers == 0)
            store(target, regrouped(result, target))
    store(place, regrouped(held, place))


@inlined
def _fetched(vector: Vector, head: Head, job: Job, first: int) -> tuple[Vector, Tile]:
    return vector, load(over(ending(selected(vector.matrix, job), job.stop), head.chunk, first, 0))


@inlined
def _staged(fetched: tuple[Vector, Tile], head: Head, memory: int) -> None:
    vector, tile = fetched
    store(over(moved(vector.written, memory), head.chunk, 0, 0), vector.transform(tile, tile))


@inlined
def _read(vector: Vector, memory: int, step: int) -> Tile:
    return load(over(moved(vector.read, memory), vector.patch, step, 0))


@inlined
def _by_key(vector: Vector, memory: int, step: int) -> Tile:
    return relaned(_read(vector, memory, step), 1)
