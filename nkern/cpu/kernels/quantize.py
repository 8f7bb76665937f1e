"""The steps of the quantisers."""

import math

from numba import njit

from nkern.cpu.params.rows import Line, Row, Vector
from nkern.cpu.primitives.lines import shifted
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.vector import INLINE, clamp_min, filled, where
from nkern.cpu.templates.reductions import columns, inside, row_max, vector_of
from nkern.ir.formats import NF4_BORDERS

LEAST_NORMAL = 2.0**-126


@njit(**INLINE)
def _height(x: Vector, sign: Vector, other_sign: Vector) -> Vector:
    return where(abs(x) < math.inf, clamp_min(sign * x, other_sign * x), math.inf)


@njit(**INLINE)
def row_peaks(row: Row, x: Line, y: Line | None, sign: Vector, other_sign: Vector) -> None:
    peaks = vector_of(row, -math.inf)
    for j in columns(row):
        peaks = clamp_min(peaks, inside(row, j, _height(load(x, j), sign, other_sign), -math.inf))
    store(y, 0, sign * row_max(row, 0, peaks))


@njit(**INLINE)
def column_peaks(j: int, x: Line, y: Line, sign: Vector, other_sign: Vector) -> None:
    peaks = filled(sign, -math.inf)
    for i in range(x.extra_size):
        peaks = clamp_min(peaks, _height(load(shifted(x, i * x.pitch, x.stop), j), sign, other_sign))
    store(y, j, sign * peaks)


@njit(**INLINE)
def _quotient(x: Vector, scale: Vector) -> Vector:
    return where(scale < LEAST_NORMAL, 0.0, x / scale)


@njit(**INLINE)
def divide(j: int, x: Line, scale: Line, y: Line, gain: Vector, offset: Vector) -> None:
    store(y, j, _quotient(load(x, j), load(scale, j)) * gain + offset)


@njit(**INLINE)
def nf4_levels(j: int, x: Line, scale: Line, y: Line) -> None:
    quotient = _quotient(load(x, j), load(scale, j))
    level = filled(quotient, 0.0)
    for border in NF4_BORDERS:
        level = where(quotient > border, level + 1, level)
    store(y, j, level)
