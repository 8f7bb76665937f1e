"""Rotary embeddings."""

import math

from numba import njit

from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.memory import load, load_index, load_pairs, store_pairs
from nkern.cpu.primitives.vector import INLINE, filled


@njit(**INLINE)
def rope(j: int, x: Line, cos: Line, sin: Line, positions: Line | None, y: Line, sign: float) -> None:
    a, b = load_pairs(x, j)
    c, s = _looked_up(j, cos, sin, positions, filled(a, math.nan))
    store_pairs(y, j, a * c - b * (sign * s), a * (sign * s) + b * c)


@njit(**INLINE)
def _looked_up(j: int, cos: Line, sin: Line, positions: Line | None, missing: Vector) -> tuple[Vector, Vector]:
    if positions is None:
        return load(cos, j), load(sin, j)
    row = load_index(positions)
    if 0 <= row < cos.extra_size:
        return load(entry(cos, row, cos.stop), j), load(entry(sin, row, sin.stop), j)
    return missing, missing
