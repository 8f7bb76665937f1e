"""Rotary embeddings."""

import math

from numba import cuda

from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import only, shifted
from nkern.cuda.primitives.memory import load, load_index, load_pairs, store_pairs
from nkern.cuda.primitives.tile import where


@cuda.jit(device=True, forceinline=True)
def rope(x: Cursor, cos: Cursor, sin: Cursor, positions: Cursor | None, y: Cursor, sign: Tile) -> None:
    a, b = load_pairs(x)
    c, s = _looked_up(cos, sin, positions)
    store_pairs(y, a * c - b * (sign * s), a * (sign * s) + b * c)


@cuda.jit(device=True, forceinline=True)
def _looked_up(cos: Cursor, sin: Cursor, positions: Cursor | None) -> tuple[Tile, Tile]:
    if positions is None:
        return load(cos), load(sin)
    row = load_index(positions)
    exists = (row >= 0) & (row < cos.extra_size)
    c, s = load(only(shifted(cos, row * cos.pitch), exists)), load(only(shifted(sin, row * sin.pitch), exists))
    return where(exists, c, math.nan), s
