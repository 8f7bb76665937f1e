"""What a fused function's kernel is composed of, beside primitives/ufuncs."""

import math

from numba import cuda

from nkern.cuda.params.views import Cursor, Row, Tile
from nkern.cuda.primitives.reductions import row_reduce
from nkern.cuda.primitives.tile import reduced
from nkern.cuda.primitives.ufuncs import maximum
from nkern.cuda.templates.rows import inside, load_once


@cuda.jit(device=True, forceinline=True)
def load_for_row(row: Row, x: Cursor) -> Tile:
    return load_once(row, x, 0.0)


@cuda.jit(device=True, forceinline=True)
def terms_of(row: Row, tile: Tile) -> Tile:
    return inside(row, tile, 0.0)


@cuda.jit(device=True, forceinline=True)
def row_peak(row: Row, pass_index: int, tile: Tile) -> Tile:
    """Unlike `row_max`, it is NaN if the row has one."""
    return row_reduce(row, pass_index, reduced(maximum, (inside(row, tile, -math.inf),)), maximum, -math.inf)
