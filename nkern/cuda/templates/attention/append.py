"""Writing new tokens to their pages, and then counting them."""

from numba import cuda

from nkern.cuda.params.attention import Appended, Batch, Pages, Sequence
from nkern.cuda.params.layout import Radix
from nkern.cuda.primitives.layout import at, divided, moved, single
from nkern.cuda.primitives.memory import move, store_index
from nkern.cuda.primitives.threads import block_index, sync_block, thread_index
from nkern.cuda.primitives.tile import any_of, as_integer, as_tile, static_map
from nkern.cuda.templates.attention.rows import page_of
from nkern.cuda.templates.attention.work import sequence_of
from nkern.cuda.templates.sequences import entry


@cuda.jit(device=True, forceinline=True)
def run_append(batch: Batch, tiles: Radix, threads: int, arrays: tuple[Appended, Appended], is_alone: int) -> None:
    """A block takes a token. One that `is_alone` in its sequence counts itself, as no other block reads that length."""
    index, tile = divided(block_index(), tiles)
    sequence, token = sequence_of(batch, index, tile, 1, 1)
    pages = batch.pages
    length = entry(pages.lengths, sequence.slot, 0, 0)
    if token < sequence.queries and 0 <= length <= pages.capacity:
        page, row, exists = page_of(pages, sequence, as_tile(length + token))
        if any_of(exists):
            static_map(_write, arrays, (sequence, token, as_integer(page), as_integer(row), threads))
    if is_alone:
        sync_block()
        if thread_index() == 0:
            _count(pages, sequence.slot, 1)


@cuda.jit(device=True, forceinline=True)
def _write(array: Appended, sequence: Sequence, token: int, page: int, row: int, threads: int) -> None:
    new, pool = array.new, array.pool
    new = moved(new, sequence.batch * new.jumps[0] + (sequence.first + token) * new.jumps[1])
    pool = moved(pool, page * pool.jumps[0] + row * pool.jumps[1])
    for number in range(thread_index(), new.rows * array.vectors.size, threads):
        head, vector = divided(number, array.vectors)
        move(at(new, single(head), single(vector * array.vec)), at(pool, single(head), single(vector * array.vec)))


@cuda.jit(device=True, forceinline=True)
def run_count(batch: Batch, sequences: int, threads: int) -> None:
    number = block_index() * threads + thread_index()
    if number < sequences:
        _count(batch.pages, entry(batch.table, number, 2, number), entry(batch.table, number, 1, batch.queries))


@cuda.jit(device=True, forceinline=True)
def _count(pages: Pages, slot: int, tokens: int) -> None:
    length = entry(pages.lengths, slot, 0, 0)
    if 0 <= length <= pages.capacity:
        store_index(at(pages.lengths, single(slot), single(0)), as_tile(length + tokens))
