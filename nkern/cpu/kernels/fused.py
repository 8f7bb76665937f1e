"""What a fused function's kernel is composed of, beside primitives/ufuncs."""

import math
from typing import Any

from numba import njit

from nkern.cpu.params.rows import Row, Total, Vector
from nkern.cpu.primitives.totals import new_total
from nkern.cpu.primitives.ufuncs import maximum
from nkern.cpu.primitives.vector import INLINE, where
from nkern.cpu.templates.reductions import columns, inside, row_max, row_sum, vector_of


@njit(**INLINE)
def walk_row(row: Row, state: Any, known: Any, body: Any) -> Any:
    for j in columns(row):
        state = body(j, state, known)
    return state


@njit(**INLINE)
def with_term(row: Row, j: int, total: Total, term: Vector) -> Total:
    return total + inside(row, j, term, 0.0)


@njit(**INLINE)
def no_peaks(row: Row) -> Vector:
    return vector_of(row, -math.inf)


@njit(**INLINE)
def with_peak(row: Row, j: int, peaks: Vector, term: Vector) -> Vector:
    return maximum(peaks, inside(row, j, term, -math.inf))


@njit(**INLINE)
def row_peak(row: Row, pass_index: int, place: int, peaks: Vector) -> Vector:
    """NaN if the row has one. `row_max` may not meet any, so they are summed beside it."""
    is_number = peaks == peaks
    nans = row_sum(row, pass_index, place + 1, new_total(row) + where(is_number, 0.0, peaks))
    return row_max(row, pass_index, where(is_number, peaks, math.inf)) - nans
