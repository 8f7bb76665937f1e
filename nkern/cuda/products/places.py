"""From a block's number to its job, and from a thread's to the addresses that it loads and stores."""

from nkern.cuda.cursors import quotient
from nkern.cuda.products.records import Digit, Job, Matrix, Patch, Place, Radix, Spread, Work
from nkern.cuda.records import Cursor, Tile
from nkern.cuda.threads import thread_index
from nkern.cuda.tile import as_integer, as_tile, below, constants, inlined


@inlined
def job_of(work: Work, number: int) -> Job:
    number, tile = divided(number, work.tiles)
    band, tile = divided(tile, work.band_tiles)
    along, down = divided(tile, work.band_height if band < work.whole_bands else work.last_height)
    number, part = divided(number, work.slices)
    batch, head = divided(number, work.heads)
    row, start = (band * work.band_height.size + down) * work.tile_rows, part * work.slice_depth
    return Job(batch, head, part, row, along * work.tile_columns, start, min(start + work.slice_depth, work.depth))


@inlined
def divided(number: int, radix: Radix) -> tuple[int, int]:
    whole = as_integer(quotient(as_tile(number), radix.divisor))
    return whole, number - whole * radix.size


@inlined
def selected(matrix: Matrix, job: Job) -> Matrix:
    return moved(matrix, job.batch * matrix.jumps[0] + job.head * matrix.jumps[1] + job.slice * matrix.jumps[2])


@inlined
def moved(matrix: Matrix, distance: int) -> Matrix:
    address = matrix.address + distance
    return Matrix(address, matrix.jumps, matrix.pitch, matrix.step, matrix.rows, matrix.columns, matrix.form)


@inlined
def placed(spread: Spread, origin: int) -> Place:
    return Place(origin + _term(spread.low) + _term(spread.high), constants(spread.steps))


@inlined
def _term(digit: Digit) -> int:
    return thread_index() // digit.span % digit.count * digit.stride


@inlined
def single(index: int) -> Place:
    return Place(index, as_tile(0))


@inlined
def at(matrix: Matrix, rows: Place, columns: Place) -> Cursor:
    first = matrix.address + rows.first * matrix.pitch + columns.first * matrix.step
    mask = _within(rows, matrix.rows) & _within(columns, matrix.columns)
    return Cursor(first + rows.steps * matrix.pitch + columns.steps * matrix.step, mask, 1, 0, matrix.form)


@inlined
def over(matrix: Matrix, patch: Patch, row: int, column: int) -> Cursor:
    """This thread's runs of the tile whose corner is given."""
    return at(matrix, placed(patch.rows, row), placed(patch.columns, column))


@inlined
def _within(place: Place, limit: int | None) -> Tile:
    if limit is None:
        return place.steps >= 0
    return below(place.steps, limit - place.first)
