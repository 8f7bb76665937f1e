"""The template that carries a head's state from one segment of a sequence to the next.

A scan is linear in its state: a segment turns S into `transition @ S + added`, where `added` is what it makes of zeros.
A block takes four of the state's columns through a sequence. A quad of threads has a row, and each of them one number.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.matmul import WorkTile
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.scan import Join, SequenceWork, Share, States
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.layout import divided, moved, over
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.threads import block_index, shared_memory, shfl_xor, sync_block, thread_index
from nkern.cuda.primitives.tile import as_row, cut, number_at, ramp, rows_like, transposed
from nkern.cuda.templates.heads import added, keep, state_at
from nkern.cuda.templates.sequences import first_chunk, sequence_work


@cuda.jit(device=True, forceinline=True)
def run_join(batch: SequenceWork, join: Join, product: Any, transitions: Share, states: States) -> None:
    """The checkpoints hold what each segment adds, and are replaced by what it starts from."""
    number, group = divided(block_index(), join.groups)
    whole = sequence_work(batch, number)
    if whole.start == whole.stop:
        return
    work = WorkTile(whole.batch, whole.head, 0, 0, group * QUAD, whole.start, whole.stop)
    segment = first_chunk(batch, batch.table, divided(number, batch.parts)[0], join.tokens)
    last, stride = (work.stop - work.start - 1) // join.tokens, -1 if join.backwards else 1
    segment += last * join.backwards
    ahead = _fetched(transitions, states.checkpoints, work, segment)
    held = load(state_at(states.first, work, work.batch, work.column))
    for turn in range(last + 1):
        transition, addend = ahead
        if turn < last:
            ahead = _fetched(transitions, states.checkpoints, work, segment + stride)
        keep(states.checkpoints, work, segment, held)
        held = product(join, transition, held, shared_memory() + turn % 2 * join.buffer_bytes) + addend
        segment += stride
    keep(states.last, work, work.batch, held)


@cuda.jit(device=True, forceinline=True)
def _fetched(transitions: Share, addends: Share, work: WorkTile, segment: int) -> tuple[Tile, Tile]:
    return load(state_at(transitions, work, segment, 0)), load(state_at(addends, work, segment, work.column))


@cuda.jit(device=True, forceinline=True)
def by_matrix(join: Join, transition: Tile, held: Tile, memory: int) -> Tile:
    """Each thread of a quad has a quarter of the transition's row."""
    store(over(moved(join.written.matrix, memory), join.written.layout, 0, 0), held)
    sync_block()
    columns = rows_like(load(over(moved(join.read.matrix, memory), join.read.layout, 0, 0)), ramp(join.columns))
    sums = added(cut(transposed(columns * as_row(transition)), 1))
    sums = sums + shfl_xor(sums, 1)
    return number_at(sums + shfl_xor(sums, 2), thread_index() % QUAD)


@cuda.jit(device=True, forceinline=True)
def by_diagonal(join: Join, transition: Tile, held: Tile, memory: int) -> Tile:
    """The zeros beside it would spread a NaN from its own key to the others."""
    return transition * held
