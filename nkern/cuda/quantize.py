"""The steps of the quantisers."""

import math

from nkern.cuda.cursors import only, shifted
from nkern.cuda.memory import load, store, zeros
from nkern.cuda.records import Cursor, Row, Tile
from nkern.cuda.reductions import row_max
from nkern.cuda.templates import inside, store_once
from nkern.cuda.tile import at_least, filled, inlined, where
from nkern.products import NF4_BORDERS

LEAST_NORMAL = 2.0**-126
_BATCH = 8  # Loads that are in flight together.


@inlined
def _height(x: Tile, sign: Tile, other_sign: Tile) -> Tile:
    return where(abs(x) < math.inf, at_least(sign * x, other_sign * x), math.inf)


@inlined
def row_peaks(row: Row, x: Cursor, y: Cursor | None, sign: Tile, other_sign: Tile) -> None:
    store_once(row, y, sign * row_max(row, 0, inside(row, _height(load(x), sign, other_sign), -math.inf)))


@inlined
def column_peaks(x: Cursor, y: Cursor, sign: Tile, other_sign: Tile) -> None:
    peaks = filled(zeros(x), -math.inf)
    for first in range(0, x.depth, _BATCH):
        for i in range(_BATCH):
            entry = only(shifted(x, (first + i) * x.pitch), first + i < x.depth)
            peaks = at_least(peaks, where(entry.mask, _height(load(entry), sign, other_sign), -math.inf))
    store(y, sign * peaks)


@inlined
def _quotient(x: Tile, scale: Tile) -> Tile:
    return where(scale < LEAST_NORMAL, 0.0, x / scale)


@inlined
def divide(x: Cursor, scale: Cursor, y: Cursor, gain: Tile, offset: Tile) -> None:
    store(y, _quotient(load(x), load(scale)) * gain + offset)


@inlined
def nf4_levels(x: Cursor, scale: Cursor, y: Cursor) -> None:
    quotient = _quotient(load(x), load(scale))
    level = filled(quotient, 0.0)
    for border in NF4_BORDERS:
        level = where(quotient > border, level + 1, level)
    store(y, level)
