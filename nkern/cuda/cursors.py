"""From an operand and a thread's place in the grid to the addresses that it loads and stores."""

from typing import Any

from nkern.cuda.maths import high_product, short_quotient
from nkern.cuda.records import Cursor, Divisor, Grid, Tile, View
from nkern.cuda.tile import inlined


@inlined
def quotient(number: Tile, divisor: Divisor | None) -> Tile:
    if divisor is None:
        return number
    if divisor.short:
        return short_quotient(number, divisor.multiplier, divisor.shift)
    return high_product(number << 2, divisor.multiplier) >> divisor.shift


@inlined
def seek(view: View, grid: Grid, number: Tile, mask: Tile) -> Cursor:
    """`view` at entry `number` of the grid."""
    address = view.address + number * view.jumps[0]
    if grid.rank > 1:
        for axis in range(len(grid.spans)):
            address += quotient(number, grid.spans[axis]) * view.jumps[axis + 1]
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
