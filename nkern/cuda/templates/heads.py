"""The template of the scans with a matrix for each head. A block holds its columns in registers for a whole sequence.

The time mixes run in it, and so do the two scans of a backward pass: of the state again, and backwards of its gradient.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.matmul import WorkTile
from nkern.cuda.params.scan import Head, HeadInput, SequenceWork, Share, States
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import only, shifted
from nkern.cuda.primitives.layout import divided, moved, over
from nkern.cuda.primitives.memory import load, regrouped, store
from nkern.cuda.primitives.mma import blank
from nkern.cuda.primitives.threads import block_index, shared_memory, shfl_xor, sync_block, thread_index
from nkern.cuda.primitives.tile import as_row, cut, rows_like, static_map, static_reduce, with_vec
from nkern.cuda.templates.scheduler import selected
from nkern.cuda.templates.sequences import ending, first_chunk, sequence_work


@cuda.jit(device=True, forceinline=True)
def over_keys(head: Head, terms: Tile) -> Tile:
    total = added(cut(terms, 1))
    for level in range(5):
        if 1 << level >= head.value_lanes:
            total = total + shfl_xor(total, 1 << level)
    return total


@cuda.jit(device=True, forceinline=True)
def added(tiles: tuple[Tile, ...]) -> Tile:
    return static_reduce(_add, tiles, (tiles[0], False), ())[0]


@cuda.jit(device=True, forceinline=True)
def _add(term: Tile, state: tuple[Tile, bool]) -> tuple[Tile, bool]:
    total, has_begun = state
    return term + total if has_begun else term, True


@cuda.jit(device=True, forceinline=True)
def run_heads(batch: SequenceWork, head: Head, kernel: Any, inputs: Any, states: States, outputs: Any) -> None:
    """Call `kernel(head, state, values, *keys)` for each token, which gives a tuple for `outputs` and the next state.

    A state's vectors are keys, and each holds values. A checkpoint is the state as it enters a chunk, from either end.
    """
    number, split = divmod(block_index(), head.splits)
    whole = sequence_work(batch, number)
    if whole.start == whole.stop:
        return
    work = WorkTile(whole.batch, whole.head, 0, 0, split * head.columns, whole.start, whole.stop)
    checkpoint = first_chunk(batch, batch.table, divided(number, batch.parts)[0], head.interval)
    last, stride = (work.stop - work.start - 1) & -head.tokens, -head.tokens if head.backwards else head.tokens
    done = last if head.backwards else 0
    ahead = static_map(_fetched, inputs, (head, work, work.start + done, True))
    held, buffer = rows_like(load(_state(states.first, work, work.batch)), blank(head.values)), 0
    for turn in range(0, last + 1, head.tokens):
        memory, buffer, first = shared_memory() + buffer, head.buffer_bytes - buffer, work.start + done
        static_map(_to_smem, ahead, (head, memory))
        ahead = static_map(_fetched, inputs, (head, work, first + stride, turn < last))
        sync_block()
        if turn == 0 or (done + head.tokens * head.backwards) % head.interval == 0:
            _keep(states.checkpoints, work, checkpoint + done // head.interval, held)
        count, chunk = min(work.stop - first, head.tokens), (head, kernel, inputs, outputs, work, memory, first)
        if count == head.tokens:
            held, count = _unrolled(head.steps, held, count, chunk)
        for step in range(count):
            held = _step(count - 1 - step if head.backwards else step, held, *chunk)
        done += stride
    _keep(states.last, work, work.batch, held)


@cuda.jit(device=True, forceinline=True)
def _unrolled(steps: Any, held: Tile, count: int, chunk: Any) -> tuple[Tile, int]:
    """The state, and how many tokens are left. Unrolled, one token's arithmetic fills the waits for another's sums."""
    if steps is None:
        return held, count
    return static_reduce(_step, steps, held, chunk), 0


@cuda.jit(device=True, forceinline=True)
def _step(
    step: int, held: Tile, head: Head, kernel: Any, inputs: Any, outputs: Any, work: WorkTile, memory: int, first: int
) -> Tile:
    values = as_row(_read(inputs[0].read, memory, step, work.column))
    results, held = kernel(head, held, values, *static_map(_by_key, inputs[1:], (memory, step)))
    static_map(_write, outputs, (results, head, work, first + step))
    return held


@cuda.jit(device=True, forceinline=True)
def _state(share: Share, work: WorkTile, entry: int) -> Cursor:
    jumps = share.matrix.jumps
    return shifted(over(share.matrix, share.layout, 0, work.column), entry * jumps[0] + work.head * jumps[1])


@cuda.jit(device=True, forceinline=True)
def _keep(share: Share | None, work: WorkTile, entry: int, held: Tile) -> None:
    if share is not None:
        place = _state(share, work, entry)
        store(place, regrouped(held, place))


@cuda.jit(device=True, forceinline=True)
def _write(output: Share, results: Any, head: Head, work: WorkTile, token: int) -> None:
    place = over(selected(output.matrix, work), output.layout, token, work.column)
    store(only(place, thread_index() % WARP < head.value_lanes), regrouped(results[output.number], place))


@cuda.jit(device=True, forceinline=True)
def _fetched(head_input: HeadInput, head: Head, work: WorkTile, first: int, exists: bool) -> tuple[HeadInput, Tile]:
    matrix = ending(selected(head_input.matrix, work), work.stop if exists else first)
    return head_input, load(over(matrix, head.chunk, first, 0))


@cuda.jit(device=True, forceinline=True)
def _to_smem(fetched: tuple[HeadInput, Tile], head: Head, memory: int) -> None:
    head_input, tile = fetched
    store(over(moved(head_input.written, memory), head.chunk, 0, 0), head_input.transform(tile))


@cuda.jit(device=True, forceinline=True)
def _read(share: Share, memory: int, step: int, column: int) -> Tile:
    return load(over(moved(share.matrix, memory), share.layout, step, column))


@cuda.jit(device=True, forceinline=True)
def _by_key(head_input: HeadInput, memory: int, step: int) -> Tile:
    return with_vec(_read(head_input.read, memory, step, 0), 1)
