"""From a thread's number to the addresses that it loads and stores."""

from numba import cuda

from nkern.cuda.params.layout import AxisLayout, LayoutTerm, Matrix, Place, Radix, ThreadLayout
from nkern.cuda.params.quantized import Boxing, Plane
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import quotient
from nkern.cuda.primitives.hopper import swizzle_of
from nkern.cuda.primitives.memory import is_shared
from nkern.cuda.primitives.threads import thread_index
from nkern.cuda.primitives.tile import as_integer, as_row, as_tile, below, constants, filled, pinned, with_vec


@cuda.jit(device=True, forceinline=True)
def divided(number: int, radix: Radix) -> tuple[int, int]:
    whole = as_integer(quotient(as_tile(number), radix.divisor))
    return whole, number - whole * radix.size


@cuda.jit(device=True, forceinline=True)
def moved(matrix: Matrix, distance: int) -> Matrix:
    address = matrix.address + distance
    return Matrix(address, matrix.jumps, matrix.pitch, matrix.step, matrix.rows, matrix.columns, matrix.spec)


@cuda.jit(device=True, forceinline=True)
def placed(axis: AxisLayout, origin: int) -> Place:
    return Place(origin + _term(axis.low) + _term(axis.high), constants(axis.steps))


@cuda.jit(device=True, forceinline=True)
def _term(term: LayoutTerm) -> int:
    return thread_index() // term.span % term.count * term.stride


@cuda.jit(device=True, forceinline=True)
def single(index: int) -> Place:
    return Place(index, as_tile(0))


@cuda.jit(device=True, forceinline=True)
def at(matrix: Matrix, rows: Place, columns: Place) -> Cursor:
    first = matrix.address + rows.first * matrix.pitch + columns.first * matrix.step
    mask = _within(rows, matrix.rows) & _within(columns, matrix.columns)
    return Cursor(first + rows.steps * matrix.pitch + columns.steps * matrix.step, mask, 1, 0, matrix.spec)


@cuda.jit(device=True, forceinline=True)
def over(matrix: Matrix, layout: ThreadLayout, row: int, column: int) -> Cursor:
    """This thread's vectors of the tile whose corner is given."""
    return at(matrix, placed(layout.rows, row), placed(layout.columns, column))


@cuda.jit(device=True, forceinline=True)
def located(plane: Plane, n: Place, k: Place) -> Cursor:
    """What stands for these weights. `k.first` and `k.steps` are divided apart, so their remainders must not add up."""
    matrix, runs = plane.matrix, as_row(constants(plane.runs))
    columns = Place(as_integer(as_tile(k.first) // plane.cover), k.steps // plane.cover)
    along = _along_row(plane.boxing, matrix.pitch, n, columns.first * matrix.step, columns.steps * matrix.step + runs)
    own, further = (n.first + (n.steps & 7)) * matrix.pitch + along.first, (n.steps & -8) * matrix.pitch + along.steps
    address = matrix.address + (pinned(own) if is_shared(matrix.spec) else own) + further
    mask = _within(n, matrix.rows) & _within(columns, matrix.columns) & (runs >= 0)
    return Cursor(with_vec(address, 1), with_vec(mask, 1), 1, 0, matrix.spec)


@cuda.jit(device=True, forceinline=True)
def _along_row(boxing: Boxing | None, line: int, n: Place, first: int, steps: Tile) -> Place:
    """In bytes. The steps stay constants as far as the swizzle allows."""
    if boxing is None:
        return Place(filled(n.steps + steps, first), steps)
    start, flips = as_tile(first), steps % line & boxing.swizzle
    swizzled = start % line ^ swizzle_of((n.first + n.steps) * line, boxing.swizzle) ^ flips
    return Place(start // line * boxing.box_bytes + swizzled, steps // line * boxing.box_bytes + steps % line - flips)


@cuda.jit(device=True, forceinline=True)
def along_rows(matrix: Matrix, rows: Cursor, columns: Place) -> Cursor:
    """A vector at each of `columns`, row after row, for rows that may start anywhere."""
    address = rows.address + columns.first * matrix.step + as_row(columns.steps) * matrix.step
    mask = rows.mask & as_row(_within(columns, matrix.columns))
    return Cursor(with_vec(address, 1), with_vec(mask, 1), 1, 0, matrix.spec)


@cuda.jit(device=True, forceinline=True)
def _within(place: Place, limit: int | None) -> Tile:
    if limit is None:
        return place.steps >= 0
    if len(place.steps) <= 2:  # Narrowing the limit would cost more than it saves.
        return place.steps < limit - place.first
    return below(place.steps, limit - place.first)
