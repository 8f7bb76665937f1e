"""From an operand and a thread's place in the grid to the addresses that it loads and stores."""

from typing import Any

from numba import cuda

from nkern.cuda.params.views import Cursor, Entry, FastDivmod, Grid, Tile, View
from nkern.cuda.primitives.maths import high_product, short_quotient
from nkern.cuda.primitives.tile import as_tile, static_map


@cuda.jit(device=True, forceinline=True)
def quotient(number: Tile, divisor: FastDivmod | None) -> Tile:
    if divisor is None:
        return number
    if divisor.short:
        return short_quotient(number, divisor.multiplier, divisor.shift)
    return high_product(number << 2, divisor.multiplier) >> divisor.shift


@cuda.jit(device=True, forceinline=True)
def entry_of(grid: Grid, number: int) -> Entry:
    """The divisions that every operand's `seek` needs, and that a grid of one axis is spared."""
    tile = as_tile(number)
    return Entry(tile, static_map(_quotient_by, grid.spans, (tile, grid.ndim > 1)), grid.ndim)


@cuda.jit(device=True, forceinline=True)
def _quotient_by(span: FastDivmod, number: Tile, wanted: bool) -> Tile:
    return quotient(number, span) if wanted else number


@cuda.jit(device=True, forceinline=True)
def seek(view: View, entry: Entry, mask: Tile) -> Cursor:
    address = view.address + entry.number * view.jumps[0]
    if entry.ndim > 1:
        for axis in range(len(entry.quotients)):
            address += entry.quotients[axis] * view.jumps[axis + 1]
    return Cursor(address, mask, view.extra_size, view.pitch, view.spec)


@cuda.jit(device=True, forceinline=True)
def along(step: int, repeat: FastDivmod | None, first: int, steps: Tile) -> Tile:
    """The distance to columns `first + steps` of a row."""
    if repeat is None:
        return first * step + steps * step  # So that vectors share an address register, and differ by constants.
    return quotient(first + steps, repeat) * step


@cuda.jit(device=True, forceinline=True)
def shifted(cursor: Cursor, distance: Any) -> Cursor:
    return Cursor(cursor.address + distance, cursor.mask, cursor.extra_size, cursor.pitch, cursor.spec)


@cuda.jit(device=True, forceinline=True)
def only(cursor: Cursor, mask: Any) -> Cursor:
    return Cursor(cursor.address, cursor.mask & mask, cursor.extra_size, cursor.pitch, cursor.spec)
