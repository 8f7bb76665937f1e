"""What a row kernel walks its row with, and its sums and maxima over that row."""

from numba import njit

from nkern.cpu.params.rows import Line, Row, Total, Vector
from nkern.cpu.primitives.maths import exp_of_negative
from nkern.cpu.primitives.memory import first_lanes, load, reals_at, store
from nkern.cpu.primitives.totals import value_of
from nkern.cpu.primitives.vector import INLINE, filled, lane_max, lane_sum
from nkern.ir.task import PASS_BYTES


@njit(**INLINE)
def columns(row: Row) -> range:
    """Where each of the row's Vectors starts."""
    return range(row.start, row.stop, row.grid.lanes)


@njit(**INLINE)
def inside(row: Row, j: int, vector: Vector, fill: float) -> Vector:
    """`vector`, with `fill` in the lanes that lie past the row's end."""
    return vector if row.across else first_lanes(row.stop - j, vector, fill)


@njit(**INLINE)
def vector_of(row: Row, value: float) -> Vector:
    return filled(row.reciprocal, value)


@njit(**INLINE)
def accumulate(total: Line | None, j: int, term: Vector) -> None:
    if total is not None:
        store(total, j, load(total, j) + term)


@njit(**INLINE)
def row_sum(row: Row, pass_index: int, place: int, total: Total) -> Vector:
    """`total` over the whole row: number `place` of the kernel's pass `pass_index`."""
    terms = value_of(total)
    if row.lines:
        return vector_of(row, lane_sum(first_lanes(row.lines, terms, 0.0)))
    return terms if row.across else vector_of(row, _join_splits(row, pass_index, place, lane_sum(terms), False))


@njit(**INLINE)
def row_mean(row: Row, pass_index: int, place: int, total: Total) -> Vector:
    return row_sum(row, pass_index, place, total) * row.reciprocal


@njit(**INLINE)
def row_max(row: Row, pass_index: int, terms: Vector) -> Vector:
    return terms if row.across else vector_of(row, _join_splits(row, pass_index, 0, lane_max(terms), True))


@njit(**INLINE)
def row_mass(row: Row, pass_index: int, own_peak: Vector, masses: Total) -> tuple[Vector, Vector]:
    """The row's peak, and the sum of `exp(x - peak)` over it, given this split's. They take places 0 and 1."""
    peak, mass = row_max(row, pass_index, own_peak), row_sum(row, pass_index, 1, masses)
    if row.splitting.split and pass_index < row.splitting.current_pass:
        mass = vector_of(row, 0.0)
        for split_index in range(row.splitting.splits):
            share = reals_at(_share(row, pass_index, split_index), lane_max(peak))
            if share[1] != 0:
                mass += share[1] * exp_of_negative(share[0] - peak)
    return peak, mass


@njit(**INLINE)
def _join_splits(row: Row, pass_index: int, place: int, own: float, greatest: bool) -> float:
    """In the launch for pass `pass_index`, note this split's share; in later ones, combine all the shares."""
    splitting = row.splitting
    if not splitting.split or pass_index > splitting.current_pass:
        return own
    if pass_index == splitting.current_pass:
        reals_at(_share(row, pass_index, row.split_index), own)[place] = own
        return own
    total = reals_at(_share(row, pass_index, 0), own)[place]
    for split_index in range(1, splitting.splits):
        share = reals_at(_share(row, pass_index, split_index), own)[place]
        total = max(total, share) if greatest else total + share
    return total


@njit(**INLINE)
def _share(row: Row, pass_index: int, split_index: int) -> int:
    splitting = row.splitting
    return splitting.totals + ((pass_index * row.grid.rows + row.number) * splitting.splits + split_index) * PASS_BYTES
