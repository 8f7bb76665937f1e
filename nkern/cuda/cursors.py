"""From an operand and a thread's place in the grid to the addresses that it loads and stores."""

from typing import Any

from nkern.cuda.maths import high_product
from nkern.cuda.records import Cursor, Divisor, Grid, Tile, View
from nkern.cuda.tile import inlined


@inlined
def quotient(number: Tile, divisor: Divisor | None) -> Tile:
    if divisor is None:
        return number
    return high_product(number << 2, divisor.multiplier) >> divisor.shift


@inlined
def seek(view: View, grid: Grid, number: Tile, columns: Any, mask: Tile) -> Cursor:
    """`view` at entry `number` of the grid, and `columns` along from there."""
    address = view.address + number * view.jumps[0]
    for axis in range(len(grid.spans)):
        if axis + 1 < grid.rank:
            address += quotient(number, grid.spans[axis]) * view.jumps[axis + 1]
    return Cursor(address + quotient(columns, view.repeat) * view.step, mask, view.depth, view.pitch, view.form)


@inlined
def shifted(cursor: Cursor, distance: Any) -> Cursor:
    return Cursor(cursor.address + distance, cursor.mask, cursor.depth, cursor.pitch, cursor.form)


@inlined
def only(cursor: Cursor, mask: Any) -> Cursor:
    return Cursor(cursor.address, cursor.mask & mask, cursor.depth, cursor.pitch, cursor.form)
