"""The template of the scans with a matrix for each head. A block holds its columns in registers from token to token.

The time mixes run in it, and so do the two scans of a backward pass: of the state again, and backwards of its gradient.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Matrix, ThreadLayout
from nkern.cuda.params.matmul import WorkTile
from nkern.cuda.params.scan import Head, HeadInput, Segments, SequenceWork, Share, States
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import only, shifted
from nkern.cuda.primitives.layout import divided, moved, over, placed
from nkern.cuda.primitives.memory import load, regrouped, store, zeros
from nkern.cuda.primitives.mma import blank
from nkern.cuda.primitives.threads import block_index, shared_memory, shfl_xor, sync_block, thread_index, warp_uniform
from nkern.cuda.primitives.tile import (
    as_row,
    cut,
    filled,
    ramp,
    rows_like,
    static_map,
    static_reduce,
    transposed,
    where,
    with_vec,
)
from nkern.cuda.templates.scheduler import selected
from nkern.cuda.templates.sequences import chunk_place, ending, first_chunk, sequence_work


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
def run_heads(
    batch: SequenceWork, segments: Segments | None, head: Head, kernel: Any, inputs: Any, states: States, outputs: Any
) -> None:
    """Call `kernel(head, state, *inputs)` for each token, which gives a tuple for `outputs` and the next state.

    A state's vectors are keys, and each holds values. A checkpoint is the state as it enters a chunk, from either end.
    """
    number, split = divmod(block_index(), head.splits)
    whole, checkpoint = _stretch(batch, segments, number, head.interval)
    if whole.start >= whole.stop:
        return
    work = WorkTile(whole.batch, whole.head, 0, 0, split * head.columns, whole.start, whole.stop)
    last, stride = (work.stop - work.start - 1) & -head.tokens, -head.tokens if head.backwards else head.tokens
    done = last if head.backwards else 0
    ahead = static_map(_fetched, inputs, (head, work, work.start + done, True))
    held, buffer = rows_like(_start(states.first, states.diagonal, work), blank(head.values)), 0
    static_map(_to_smem, ahead, (head, shared_memory()))
    for turn in range(0, last + 1, head.tokens):
        memory, buffer, first = shared_memory() + buffer, head.buffer_bytes - buffer, work.start + done
        # Held over to the next turn, these would be widened at once, which waits for their loads.
        ahead = static_map(_fetched, inputs, (head, work, first + stride, turn < last))
        sync_block()
        if turn == 0 or (done + head.tokens * head.backwards) % head.interval == 0:
            keep(states.checkpoints, work, checkpoint + done // head.interval, held)
        count = min(work.stop - first, head.tokens)
        chunk = head, kernel, inputs, outputs, work, memory, first, count
        held, taken = _unrolled(head.steps, held, count, chunk)
        for step in range(taken, count):
            held = _step(0, held, step, *chunk)
        if turn < last:
            static_map(_to_smem, ahead, (head, shared_memory() + buffer))
        done += stride
    keep(states.last, work, work.batch, held)


@cuda.jit(device=True, forceinline=True)
def _stretch(batch: SequenceWork, segments: Segments | None, number: int, interval: int) -> tuple[WorkTile, int]:
    """A block's tokens, and the number of their first checkpoint. A segment's own number stands for its slot."""
    part, head = divided(number, batch.parts)
    if segments is None:
        return sequence_work(batch, number), first_chunk(batch, batch.table, part, interval)
    sequence, earlier = chunk_place(batch, segments.sequences, part, segments.tokens)
    # After a division the assembler no longer knows that the warp keeps together, and would check at every shuffle.
    sequence, skipped = warp_uniform(sequence), warp_uniform(earlier) * segments.tokens
    whole = sequence_work(batch, sequence * batch.parts.size)
    start, checkpoint = whole.start + skipped, first_chunk(batch, batch.table, sequence, interval) + skipped // interval
    return WorkTile(part, head, 0, 0, 0, start, min(start + segments.tokens, whole.stop)), checkpoint


@cuda.jit(device=True, forceinline=True)
def _start(share: Share, diagonal: int | None, work: WorkTile) -> Tile:
    place = state_at(share, work, work.batch, work.column)
    if diagonal is None:
        return load(place)
    nothing, keys, values = zeros(place), placed(share.layout.rows, 0), placed(share.layout.columns, work.column)
    distance = values.first - keys.first + (values.steps - keys.steps) + as_row(ramp(transposed(nothing)))
    return where(distance == 0, filled(nothing, diagonal), nothing)


@cuda.jit(device=True, forceinline=True)
def _unrolled(steps: Any, held: Tile, count: int, chunk: Any) -> tuple[Tile, int]:
    """The state, and how many tokens it has taken. One token's arithmetic fills the waits for another's sums."""
    if steps is None:
        return held, 0
    taken = 0
    while taken + len(steps) <= count:
        held, taken = static_reduce(_step, steps, held, (taken, *chunk)), taken + len(steps)
    return held, taken


@cuda.jit(device=True, forceinline=True)
def _step(
    later: int, held: Tile, taken: int, head: Head, kernel: Any, inputs: Any, outputs: Any, work: WorkTile, memory: int,
    first: int, count: int,
) -> Tile:  # fmt: skip
    step = count - 1 - taken - later if head.backwards else taken + later
    results, held = kernel(head, held, *static_map(_read, inputs, (memory, step, work.column)))
    static_map(_write, outputs, (results, head, work, first + step))
    return held


@cuda.jit(device=True, forceinline=True)
def state_at(share: Share, work: WorkTile, entry: int, column: int) -> Cursor:
    jumps = share.matrix.jumps
    return shifted(over(share.matrix, share.layout, 0, column), entry * jumps[0] + work.head * jumps[1])


@cuda.jit(device=True, forceinline=True)
def keep(share: Share | None, work: WorkTile, entry: int, held: Tile) -> None:
    if share is not None:
        place = state_at(share, work, entry, work.column)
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
def _read(head_input: HeadInput, memory: int, step: int, column: int) -> Tile:
    return head_input.reader(moved(head_input.read.matrix, memory), head_input.read.layout, step, column)


@cuda.jit(device=True, forceinline=True)
def by_value(matrix: Matrix, layout: ThreadLayout, step: int, column: int) -> Tile:
    return as_row(load(over(matrix, layout, step, column)))


@cuda.jit(device=True, forceinline=True)
def by_key(matrix: Matrix, layout: ThreadLayout, step: int, column: int) -> Tile:
    return with_vec(load(over(matrix, layout, step, 0)), 1)
