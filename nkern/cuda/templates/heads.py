"""The template of the time mixes with a matrix for each head. A block holds one in registers for a whole sequence."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.matmul import WorkTile
from nkern.cuda.params.scan import VALUES, Head, HeadInput, SequenceWork
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.cursors import only
from nkern.cuda.primitives.layout import moved, over
from nkern.cuda.primitives.maths import plus
from nkern.cuda.primitives.memory import load, regrouped, store
from nkern.cuda.primitives.reductions import across_warp
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block, thread_index
from nkern.cuda.primitives.tile import cut, static_map, static_reduce, with_vec
from nkern.cuda.templates.scheduler import selected
from nkern.cuda.templates.sequences import ending, sequence_work


@cuda.jit(device=True, forceinline=True)
def over_keys(head: Head, terms: Tile) -> Tile:
    rows = cut(terms, 1)
    return across_warp(static_reduce(_add, rows[1:], rows[0], ()), head.reduce_width, plus)


@cuda.jit(device=True, forceinline=True)
def _add(term: Tile, total: Tile) -> Tile:
    return term + total


@cuda.jit(device=True, forceinline=True)
def run_heads(batch: SequenceWork, head: Head, kernel: Any, inputs: Any, state: Matrix, y: Matrix) -> None:
    """Call `kernel(head, state, v, *others)` for each token. A state's vectors are keys, and each holds values."""
    work = sequence_work(batch, block_index())
    if work.start == work.stop:
        return
    place, ahead = over(selected(state, work), head.state, 0, 0), static_map(_fetched, inputs, (head, work, work.start))
    held, buffer = with_vec(load(place), VALUES), 0
    for first in range(work.start, work.stop, head.tokens):
        memory, buffer = shared_memory() + buffer, head.buffer_bytes - buffer
        static_map(_to_smem, ahead, (head, memory))
        ahead = static_map(_fetched, inputs, (head, work, first + head.tokens))
        sync_block()
        for step in range(min(work.stop - first, head.tokens)):
            v = with_vec(_read(inputs[0], memory, step), VALUES)
            result, held = kernel(head, held, v, *static_map(_by_key, inputs[1:], (memory, step)))
            target = only(over(selected(y, work), head.y, first + step, 0), thread_index() % head.reduce_width == 0)
            store(target, regrouped(result, target))
    store(place, regrouped(held, place))


@cuda.jit(device=True, forceinline=True)
def _fetched(head_input: HeadInput, head: Head, work: WorkTile, first: int) -> tuple[HeadInput, Tile]:
    return head_input, load(over(ending(selected(head_input.matrix, work), work.stop), head.chunk, first, 0))


@cuda.jit(device=True, forceinline=True)
def _to_smem(fetched: tuple[HeadInput, Tile], head: Head, memory: int) -> None:
    head_input, tile = fetched
    store(over(moved(head_input.written, memory), head.chunk, 0, 0), head_input.transform(tile))


@cuda.jit(device=True, forceinline=True)
def _read(head_input: HeadInput, memory: int, step: int) -> Tile:
    return load(over(moved(head_input.read, memory), head_input.layout, step, 0))


@cuda.jit(device=True, forceinline=True)
def _by_key(head_input: HeadInput, memory: int, step: int) -> Tile:
    return with_vec(_read(head_input, memory, step), 1)
