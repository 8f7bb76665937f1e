"""The steps of the quantisers."""

import math

from numba import cuda

from nkern.cuda.params.views import Cursor, Row, Tile
from nkern.cuda.primitives.cursors import only, shifted
from nkern.cuda.primitives.memory import load, store, zeros
from nkern.cuda.primitives.reductions import row_max
from nkern.cuda.primitives.tile import clamp_min, filled, where
from nkern.cuda.templates.rows import inside, store_once
from nkern.ir.formats import NF4_BORDERS

LEAST_NORMAL = 2.0**-126
_BATCH = 8  # Loads that are in flight together.


@cuda.jit(device=True, forceinline=True)
def _height(x: Tile, sign: Tile, other_sign: Tile) -> Tile:
    return where(abs(x) < math.inf, clamp_min(sign * x, other_sign * x), math.inf)


@cuda.jit(device=True, forceinline=True)
def row_peaks(row: Row, x: Cursor, y: Cursor | None, sign: Tile, other_sign: Tile) -> None:
    store_once(row, y, sign * row_max(row, 0, inside(row, _height(load(x), sign, other_sign), -math.inf)))


@cuda.jit(device=True, forceinline=True)
def column_peaks(x: Cursor, y: Cursor, sign: Tile, other_sign: Tile) -> None:
    peaks = filled(zeros(x), -math.inf)
    for first in range(0, x.extra_size, _BATCH):
        for i in range(_BATCH):
            entry = only(shifted(x, (first + i) * x.pitch), first + i < x.extra_size)
            peaks = clamp_min(peaks, where(entry.mask, _height(load(entry), sign, other_sign), -math.inf))
    store(y, sign * peaks)


@cuda.jit(device=True, forceinline=True)
def _quotient(x: Tile, scale: Tile) -> Tile:
    return where(scale < LEAST_NORMAL, 0.0, x / scale)


@cuda.jit(device=True, forceinline=True)
def divide(x: Cursor, scale: Cursor, y: Cursor, gain: Tile, offset: Tile) -> None:
    store(y, _quotient(load(x), load(scale)) * gain + offset)


@cuda.jit(device=True, forceinline=True)
def nf4_levels(x: Cursor, scale: Cursor, y: Cursor) -> None:
    quotient = _quotient(load(x), load(scale))
    level = filled(quotient, 0.0)
    for border in NF4_BORDERS:
        level = where(quotient > border, level + 1, level)
    store(y, level)
