"""From an operand and a thread's place in the grid to the addresses that it loads and stores."""

from typing import Any

from nkern.cuda.maths import high_product, short_quotient
from nkern.cuda.records import Cursor, Divisor, Entry, Grid, Tile, View
from nkern.cuda.tile import as_tile, each, inlined


@inlined
def quotient(number: Tile, divisor: Divisor | None) -> Tile:
    if divisor is None:
        return number
    if divisor.short:
        return short_quotient(number, divisor.multiplier, divisor.shift)
    return high_product(number << 2, divisor.multiplier) >> divisor.shift


@inlined
def entry_of(grid: Grid, number: int) -> Entry:
    """The divisions that every operand's `seek` needs, and that a grid of one axis is spared."""
    tile = as_tile(number)
    return Entry(tile, each(_quotient_by, grid.spans, (tile, grid.rank > 1)), grid.rank)


@inlined
def _quotient_by(span: Divisor, number: Tile, wanted: bool) -> Tile:
    return quotient(number, span) if wanted else number


@inlined
def seek(view: View, entry: Entry, mask: Tile) -> Cursor:
    address = view.address + entry.number * view.jumps[0]
    if entry.rank > 1:
        for axis in range(len(entry.quotients)):
            address += entry.quotients[axis] * view.jumps[axis + 1]
    return Cursor(address, mask, view.depth, view.pitch, view.form)


@inlined
def along(step: int, repeat: Divisor | None, first: int, steps: Tile) -> Tile:
    """The distance to columns `first + steps` of a row."""
    if repeat is None:
        return first * step + steps * step  # So that runs share an address register, and differ by constants.
    return quotient(first + steps, repeat) * step


@inlined
def shifted(cursor: Cursor, distance: Any) -> Cursor:
    return Cursor(cursor.address + distance, cursor.mask, cursor.depth, cursor.pitch, cursor.form)


@inlined
def only(cursor: Cursor, mask: Any) -> Cursor:
    return Cursor(cursor.address, cursor.mask & mask, cursor.depth, cursor.pitch, cursor.form)
