"""The steps of the quantisers."""

import math

from nkern.cpu.memory import load, store
from nkern.cpu.records import Line, Row, Vector
from nkern.cpu.templates import columns, inside, row_max, shifted, vector_of
from nkern.cpu.vector import at_least, filled, inlined, where
from nkern.products import NF4_BORDERS

LEAST_NORMAL = 2.0**-126


@inlined
def _height(x: Vector, sign: Vector, other_sign: Vector) -> Vector:
    return where(abs(x) < math.inf, at_least(sign * x, other_sign * x), math.inf)


@inlined
def row_peaks(row: Row, x: Line, y: Line | None, sign: Vector, other_sign: Vector) -> None:
    peaks = vector_of(row, -math.inf)
    for j in columns(row):
        peaks = at_least(peaks, inside(row, j, _height(load(x, j), sign, other_sign), -math.inf))
    store(y, 0, sign * row_max(row, 0, peaks))


@inlined
def column_peaks(j: int, x: Line, y: Line, sign: Vector, other_sign: Vector) -> None:
    peaks = filled(sign, -math.inf)
    for i in range(x.depth):
        peaks = at_least(peaks, _height(load(shifted(x, i * x.pitch, x.stop), j), sign, other_sign))
    store(y, j, sign * peaks)


@inlined
def _quotient(x: Vector, scale: Vector) -> Vector:
    return where(scale < LEAST_NORMAL, 0.0, x / scale)


@inlined
def divide(j: int, x: Line, scale: Line, y: Line, gain: Vector, offset: Vector) -> None:
    store(y, j, _quotient(load(x, j), load(scale, j)) * gain + offset)


@inlined
def nf4_levels(j: int, x: Line, scale: Line, y: Line) -> None:
    quotient = _quotient(load(x, j), load(scale, j))
    level = filled(quotient, 0.0)
    for border in NF4_BORDERS:
        level = where(quotient > border, level + 1, level)
    store(y, j, level)
