"""Softmax, its logarithm, and their gradients. A kernel stores only in its last loop, so it can run in place."""

import math

from numba import njit

from nkern.cpu.params.rows import Line, Row, Vector
from nkern.cpu.primitives.maths import exp, exp_of_negative, log
from nkern.cpu.primitives.memory import load, load_or, prefetch, store
from nkern.cpu.primitives.totals import new_total
from nkern.cpu.primitives.vector import INLINE, clamp_min, fma
from nkern.cpu.templates.reductions import columns, inside, row_max, row_sum, vector_of


@njit(**INLINE)
def _logits(j: int, x: Line, mask: Line | None, scale: Vector) -> Vector:
    # Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
    return fma(load(x, j), scale, load_or(mask, j, 0.0))


@njit(**INLINE)
def softmax(row: Row, x: Line, mask: Line | None, y: Line | None, scale: Vector) -> None:
    peaks = vector_of(row, -math.inf)
    for j in columns(row):
        peaks = clamp_min(peaks, inside(row, j, _logits(j, x, mask, scale), -math.inf))
    peak = row_max(row, 0, peaks)
    masses = new_total(row)
    for j in columns(row):
        prefetch(x, j)
        masses += inside(row, j, exp_of_negative(_logits(j, x, mask, scale) - peak), 0.0)
    share = 1 / row_sum(row, 1, 0, masses)
    for j in columns(row):
        store(y, j, exp_of_negative(_logits(j, x, mask, scale) - peak) * share)


@njit(**INLINE)
def softmax_bwd(row: Row, grad: Line, y: Line, d_x: Line | None, scale: Vector) -> None:
    products = new_total(row)
    for j in columns(row):
        products += inside(row, j, load(grad, j) * load(y, j), 0.0)
    dot_dy_y = row_sum(row, 0, 0, products)
    for j in columns(row):
        prefetch(grad, j)
        prefetch(y, j)
        store(d_x, j, scale * load(y, j) * (load(grad, j) - dot_dy_y))


@njit(**INLINE)
def log_softmax(row: Row, x: Line, y: Line | None) -> None:
    peaks = vector_of(row, -math.inf)
    for j in columns(row):
        peaks = clamp_min(peaks, inside(row, j, load(x, j), -math.inf))
    peak = row_max(row, 0, peaks)
    masses = new_total(row)
    for j in columns(row):
        prefetch(x, j)
        masses += inside(row, j, exp_of_negative(load(x, j) - peak), 0.0)
    log_mass = log(row_sum(row, 1, 0, masses))
    for j in columns(row):
        store(y, j, load(x, j) - peak - log_mass)


@njit(**INLINE)
def log_softmax_bwd(row: Row, grad: Line, y: Line, d_x: Line | None) -> None:
    terms = new_total(row)
    for j in columns(row):
        terms += inside(row, j, load(grad, j), 0.0)
    sum_dy = row_sum(row, 0, 0, terms)
    for j in columns(row):
        prefetch(grad, j)
        store(d_x, j, load(grad, j) - exp(load(y, j)) * sum_dy)
