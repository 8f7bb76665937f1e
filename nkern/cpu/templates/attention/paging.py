"""Where a sequence's keys lie. Without paging, a sequence is one page."""

from numba import njit

from nkern.cpu.params.attention import Batch, Sequence
from nkern.cpu.primitives.vector import INLINE
from nkern.cpu.templates.attention.batch import index_at


@njit(**INLINE)
def run_at(batch: Batch, sequence: Sequence, key: int, stop: int) -> tuple[int, int, int]:
    """The page of a key, its row there, and how many keys before `stop` follow on in that page."""
    paging = batch.paging
    if not paging.table.size:
        return sequence.entry, sequence.first + key, stop - key
    column, row = divmod(key, paging.page_size)
    return index_at(paging.table, sequence.slot, column), row, min(paging.page_size - row, stop - key)


@njit(**INLINE)
def has_bad_length(batch: Batch, sequence: Sequence) -> bool:
    return batch.paging.table.size > 0 and not 0 <= sequence.keys <= batch.paging.capacity


@njit(**INLINE)
def is_readable(batch: Batch, sequence: Sequence, start: int, stop: int) -> bool:
    """Whether the sequence's length is in range, and so is the page number of each of these keys."""
    if has_bad_length(batch, sequence):
        return False
    paging = batch.paging
    if paging.table.size and start < stop:
        for column in range(start // paging.page_size, (stop - 1) // paging.page_size + 1):
            if not 0 <= index_at(paging.table, sequence.slot, column) < paging.pages:
                return False
    return True
