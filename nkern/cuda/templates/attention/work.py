"""From a work tile's number to its sequence, its rows, and the columns that they see."""

from numba import cuda

from nkern.cuda.params.attention import Batch, Pages, Schedule, Sequence, Work
from nkern.cuda.primitives.layout import divided
from nkern.cuda.templates.scheduler import work_tile
from nkern.cuda.templates.sequences import entry


@cuda.jit(device=True, forceinline=True)
def work_of(schedule: Schedule, number: int) -> Work:
    """It has no rows if it lies between two packed sequences. Under a causal mask the longest come first."""
    place, by_keys, step = work_tile(schedule.order, number), schedule.by_keys, schedule.tile_columns
    batch, head = divided(place.row, schedule.heads)
    tile = place.column if by_keys else schedule.tiles - 1 - place.column
    sequence, row = sequence_of(schedule.batch, batch, tile, schedule.stacked.size, schedule.tile_rows)
    queries, keys = sequence.queries, _keys(schedule.batch.pages, sequence)
    tokens, columns = (keys, queries) if by_keys else (queries, keys)
    row_stop = min(row + schedule.tile_rows, tokens * schedule.stacked.size)
    first, last = divided(row, schedule.stacked)[0], divided(max(row_stop - 1, 0), schedule.stacked)[0]
    low, high = columns - tokens - schedule.before, columns - tokens + schedule.after + 1
    start, stop = max(first + low, 0), min(last + high, columns)
    if by_keys:  # The statistics lie in whole steps.
        start &= -step
    if schedule.splits.size > 1:
        share = divided((max(stop - start, 1) - 1) // step + schedule.splits.size, schedule.splits)[0] * step
        start += place.k_split * share
        stop = min(stop, start + share)
    return Work(
        sequence, head, place.k_split, row, row_stop, low, high, columns, start, stop, last + low,
        min(first + high, columns),
    )  # fmt: skip


@cuda.jit(device=True, forceinline=True)
def sequence_of(batch: Batch, index: int, tile: int, stacked: int, tile_rows: int) -> tuple[Sequence, int]:
    """The sequence that owns a tile of the dense batch `index`, and the tile's first row in it."""
    table, number, beyond = batch.table, 0, batch.count
    while beyond - number > 1:
        middle = number + beyond >> 1
        if entry(table, middle, 0, 0) * stacked // tile_rows + middle <= tile:
            number = middle
        else:
            beyond = middle
    first, slot = entry(table, number, 0, 0), entry(table, number, 2, index)
    queries, keys = entry(table, number, 1, batch.queries), entry(table, number, 1, batch.keys)
    row = (tile - first * stacked // tile_rows - number) * tile_rows
    return Sequence(index, number, first, slot, queries, keys), row


@cuda.jit(device=True, forceinline=True)
def _keys(pages: Pages | None, sequence: Sequence) -> int:
    """For a length out of range, one that puts every query past the end of its table."""
    if pages is None:
        return sequence.keys
    length = entry(pages.lengths, sequence.slot, 0, 0)
    return length if 0 <= length <= pages.capacity else pages.capacity + sequence.queries


@cuda.jit(device=True, forceinline=True)
def kv_head(schedule: Schedule, work: Work) -> int:
    return divided(work.head, schedule.group)[0]


@cuda.jit(device=True, forceinline=True)
def next_step(schedule: Schedule, work: Work, head: int, column: int) -> tuple[int, int]:
    """Its head and column. After a head's last step comes the next head's first."""
    column += schedule.tile_columns
    return (head, column) if column < work.stop else (head + 1, work.start)
