"""Cross-entropy and its gradient. A kernel stores only in its last loop, so it can run in place."""

import math

from numba import njit

from nkern.cpu.kernels.activation import tanh, tanh_grad
from nkern.cpu.params.rows import Line, Row, Vector
from nkern.cpu.primitives.maths import exp_of_negative, log
from nkern.cpu.primitives.memory import first_lanes, load, load_index, load_or, prefetch, store
from nkern.cpu.primitives.totals import new_total, scaled
from nkern.cpu.primitives.vector import INLINE, any_lane, clamp_min, filled, lane_max, where
from nkern.cpu.templates.reductions import columns, inside, row_mass, row_sum, vector_of


@njit(**INLINE)
def count_label(j: int, labels: Line, counted: Line, ignore_index: int) -> None:
    store(counted, j, 0.0 if load_index(labels) == ignore_index else 1.0)


@njit(**INLINE)
def mean(j: int, total: Line, count: Line, y: Line) -> None:
    store(y, j, load(total, j) / load(count, j))


@njit(**INLINE)
def rescale(j: int, x: Line, grad: Line, count: Line | None, y: Line) -> None:
    g = load(grad, j)
    store(y, j, load(x, j) * (g / clamp_min(filled(g, load_or(count, j, 1.0)), 1.0)))


@njit(**INLINE)
def cross_entropy(
    row: Row,
    logits: Line,
    labels: Line,
    counted: Line,
    grad: Line | None,
    count: Line | None,
    loss: Line | None,
    d_logits: Line | None,
    smoothing: Vector,
    softcap: Vector | None,
    z_loss: Vector,
) -> None:
    label, zero, is_counted = load_index(labels), vector_of(row, 0.0), any_lane(load(counted, 0) > 0)
    if not (is_counted and 0 <= label < row.grid.width):
        store(loss, 0, math.nan if is_counted else 0.0)
        for j in columns(row):
            store(d_logits, j, math.nan if is_counted else 0.0)
        return

    peak, masses, picked, shares = vector_of(row, -math.inf), new_total(row), new_total(row), new_total(row)
    for j in columns(row):
        z = _capped(load(logits, j), softcap)
        shares += inside(row, j, z * row.reciprocal, 0.0)
        if j <= label < j + row.grid.lanes:
            picked += where(_one_hot(row, label - j) > 0, z, zero)
        z = inside(row, j, z, -math.inf)
        if any_lane(z > peak):
            higher = vector_of(row, lane_max(clamp_min(peak, z)))
            peak, masses = higher, scaled(masses, exp_of_negative(peak - higher))
        masses += exp_of_negative(z - where(peak == -math.inf, zero, peak))
    peak, mass = row_mass(row, 0, peak, masses)
    log_mass, above_label, above_mean = log(mass), peak - row_sum(row, 0, 2, picked), peak - row_sum(row, 0, 3, shares)
    lse = peak + log_mass
    gap = where(smoothing > 0, (1 - smoothing) * above_label + smoothing * above_mean, above_label)
    store(loss, 0, gap + log_mass + z_loss * lse * lse)

    if d_logits is not None:
        weight = filled(zero, load_or(grad, 0, 1.0)) / load_or(count, 0, 1.0)
        share, floor = weight * (1 + 2 * z_loss * lse) / mass, weight * smoothing * row.reciprocal
        for j in columns(row):
            prefetch(logits, j)
            x = load(logits, j)
            d_z = exp_of_negative(_capped(x, softcap) - peak) * share - floor
            if j <= label < j + row.grid.lanes:
                d_z -= _one_hot(row, label - j) * weight * (1 - smoothing)
            store(d_logits, j, _capped_grad(x, d_z, softcap))


@njit(**INLINE)
def _one_hot(row: Row, lane: int) -> Vector:
    ones = vector_of(row, 1.0)
    return first_lanes(lane + 1, ones, 0.0) - first_lanes(lane, ones, 0.0)


@njit(**INLINE)
def _capped(x: Vector, softcap: Vector | None) -> Vector:
    return x if softcap is None else where(x == -math.inf, x, softcap * tanh(x * (1 / softcap)))


@njit(**INLINE)
def _capped_grad(x: Vector, g: Vector, softcap: Vector | None) -> Vector:
    return g if softcap is None else tanh_grad(x * (1 / softcap), g)
