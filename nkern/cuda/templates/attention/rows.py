"""Where the rows of a sequence lie: stacked by head, one after another, or in pages."""

from numba import cuda

from nkern.cuda.params.attention import Pages, Rows, Schedule, Sequence, Work
from nkern.cuda.params.layout import AxisLayout, Matrix, Place
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import only, quotient
from nkern.cuda.primitives.layout import along_rows, at, placed, single
from nkern.cuda.primitives.memory import load_index
from nkern.cuda.primitives.tile import below


@cuda.jit(device=True, forceinline=True)
def tile_rows(matrix: Matrix, schedule: Schedule, work: Work, head: int, layout: AxisLayout) -> Cursor:
    """The start of each of this thread's rows of a work tile."""
    place, stacked, jumps = placed(layout, work.row), schedule.stacked, matrix.jumps
    rows = place.first + place.steps
    tokens = quotient(rows, stacked.divisor)
    first = matrix.address + work.sequence.batch * jumps[0] + work.sequence.first * matrix.pitch + work.split * jumps[2]
    address = first + ((head - tokens) * stacked.size + rows) * jumps[1] + tokens * matrix.pitch
    return Cursor(address, below(place.steps, work.row_stop - place.first), 1, 0, matrix.spec)


@cuda.jit(device=True, forceinline=True)
def cursor_of(array: Rows, schedule: Schedule, work: Work, layout: AxisLayout, column: int) -> Cursor:
    rows = tile_rows(array.matrix, schedule, work, work.head, layout)
    return along_rows(array.matrix, rows, placed(array.columns, column))


@cuda.jit(device=True, forceinline=True)
def step_rows(matrix: Matrix, pages: Pages | None, work: Work, head: int, place: Place) -> tuple[Cursor, Tile]:
    """The start of the row of each of a step's tokens, and whether it is lost, in a page that does not exist."""
    wanted, first = below(place.steps, work.stop - place.first), matrix.address + head * matrix.jumps[1]
    if pages is None:
        first += work.sequence.batch * matrix.jumps[0] + (work.sequence.first + place.first) * matrix.pitch
        return Cursor(first + place.steps * matrix.pitch, wanted, 1, 0, matrix.spec), place.steps < 0
    page, row, exists = page_of(pages, work.sequence, place.first + place.steps)
    address = first + page * matrix.jumps[0] + row * matrix.pitch
    return Cursor(address, wanted & exists, 1, 0, matrix.spec), wanted & ~exists


@cuda.jit(device=True, forceinline=True)
def page_of(pages: Pages, sequence: Sequence, tokens: Tile) -> tuple[Tile, Tile, Tile]:
    """Each token's page, its row there, and whether the table has such an entry and the pool such a page."""
    entries, listed = quotient(tokens, pages.size.divisor), tokens < pages.capacity
    page = load_index(only(at(pages.table, single(sequence.slot), Place(0, entries)), listed))
    return page, tokens - entries * pages.size.size, listed & (page >= 0) & (page < pages.count)
