"""Drawing a token from each row of logits, without a sort. Sums along a row are float64."""

import math
from typing import Any

import numpy as np
from numba import njit

from nkern.cpu.params.rows import Grid, Line, Vector
from nkern.cpu.primitives.lines import entry, own
from nkern.cpu.primitives.maths import exp
from nkern.cpu.primitives.memory import first_lanes, load, reals_at, store
from nkern.cpu.primitives.vector import INLINE, clamp_max, clamp_min, filled, lane_max, lane_sum, where


@njit(**INLINE)
def sample(
    chunk: int, grid: Grid, logits: Line, uniform: Line, tokens: Line, scratch: Line, zeros: Vector, chances: Any
) -> None:
    """`chances` are `_drawn`'s last arguments, or None to take the greatest logit, which compiles much sooner."""
    masses = own(scratch, chunk)
    for number in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
        row, peaks = entry(logits, number, grid.width), filled(zeros, -math.inf)
        for j in _columns(grid):
            peaks = clamp_min(peaks, _logits(row, j))
        peak = lane_max(peaks)
        token = _first_of(grid, row, masses, peak)
        if chances is not None:  # noqa: SIM102  Numba prunes only a plain test.
            if not math.isinf(peak):
                token = _drawn(grid, row, masses, peak, reals_at(entry(uniform, number, 0).address, peak)[0], *chances)
        reals_at(entry(tokens, number, 0).address, np.int32(0))[0] = token


@njit(**INLINE)
def _drawn(
    grid: Grid, row: Line, masses: Line, peak: float, uniform: float, coldness: Vector, top_p: Vector, top_k: int,
    min_p: Vector,
) -> int:  # fmt: skip
    """`coldness` is the reciprocal of the temperature."""
    for j in _columns(grid):
        store(masses, j, exp((_logits(row, j) - peak) * coldness))
    if top_k:
        _keep_from(grid, masses, _least_kept(grid, masses, float(top_k), filled(top_p, 1.0)))
    floor = min_p
    if lane_max(top_p) < 1:
        goal = lane_max(top_p) * _total(grid, masses)
        floor = clamp_min(floor, _least_kept(grid, masses, goal, filled(top_p, 0.0)))
    _keep_from(grid, masses, floor)
    return _draw(grid, masses, uniform)


@njit(**INLINE)
def _columns(grid: Grid) -> range:
    return range(0, grid.width, grid.lanes)


@njit(**INLINE)
def _logits(row: Line, j: int) -> Vector:
    x = load(row, j)
    return first_lanes(row.stop - j, where(x == x, x, -math.inf), -math.inf)


@njit(**INLINE)
def _first_of(grid: Grid, row: Line, scratch: Line, peak: float) -> int:
    j = 0
    while lane_max(_logits(row, j)) < peak:
        j += grid.lanes
    store(scratch, 0, _logits(row, j))
    lane = 0
    while reals_at(scratch.address, peak)[lane] < peak:
        lane += 1
    return j + lane


@njit(**INLINE)
def _total(grid: Grid, masses: Line) -> float:
    total = 0.0
    for j in _columns(grid):
        total += lane_sum(load(masses, j))
    return total


@njit(**INLINE)
def _least_kept(grid: Grid, masses: Line, goal: float, least_weight: Vector) -> Vector:
    """The greatest mass such that those from it up weigh `goal`. With a `least_weight` of 1 that counts them.

    Each bound of the bisection moves on to a mass that occurs, so a few passes are enough.
    """
    zeros = filled(least_weight, 0.0)
    low, high = zeros, zeros + 1
    while lane_max(high - low) > 0:
        middle = (low + high) * 0.5
        middle = where(middle > low, middle, high)
        kept, below, above = 0.0, low, high
        for j in _columns(grid):
            mass = load(masses, j)
            kept += lane_sum(where(mass < middle, 0.0, clamp_min(mass, least_weight)))
            below = clamp_min(below, where(mass < middle, mass, low))
            above = clamp_max(above, where(mass < middle, high, mass))
        if kept >= goal:
            low = filled(zeros, -lane_max(-above))
        else:
            high = filled(zeros, lane_max(below))
    return low


@njit(**INLINE)
def _keep_from(grid: Grid, masses: Line, floor: Vector) -> None:
    for j in _columns(grid):
        store(masses, j, where(load(masses, j) < floor, 0.0, load(masses, j)))


@njit(**INLINE)
def _draw(grid: Grid, masses: Line, uniform: float) -> int:
    """Find the Vector in which the running sum passes the goal, and then the lane."""
    goal = uniform * _total(grid, masses)
    running, before, start = 0.0, 0.0, 0
    for j in _columns(grid):
        mass = lane_sum(load(masses, j))
        if mass > 0:
            before, start = running, j
            running += mass
            if running > goal:
                break
    numbers, token = reals_at(masses.address, uniform), start
    for j in range(start, start + grid.lanes):
        if numbers[j] > 0:
            before, token = before + numbers[j], j
            if before > goal:
                break
    return token
