"""Softmax and its gradient. A kernel stores only in its last loop, so it can run in place."""

import math

from nkern.cpu.maths import exp_of_negative
from nkern.cpu.memory import load, load_or, prefetch, store
from nkern.cpu.records import Line, Row, Vector
from nkern.cpu.templates import columns, inside, row_max, row_sum, vector_of
from nkern.cpu.totals import new_total
from nkern.cpu.vector import at_least, fma, inlined


@inlined
def _logits(j: int, x: Line, mask: Line | None, scale: Vector) -> Vector:
    # Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
    return fma(load(x, j), scale, load_or(mask, j, 0.0))


@inlined
def softmax(row: Row, x: Line, mask: Line | None, y: Line | None, scale: Vector) -> None:
    peaks = vector_of(row, -math.inf)
    for j in columns(row):
        peaks = at_least(peaks, inside(row, j, _logits(j, x, mask, scale), -math.inf))
    peak = row_max(row, 0, peaks)
    masses = new_total(row)
    for j in columns(row):
        prefetch(x, j)
        masses += inside(row, j, exp_of_negative(_logits(j, x, mask, scale) - peak), 0.0)
    share = 1 / row_sum(row, 1, 0, masses)
    for j in columns(row):
        store(y, j, exp_of_negative(_logits(j, x, mask, scale) - peak) * share)


@inlined
def softmax_bwd(row: Row, grad: Line, y: Line, d_x: Line | None, scale: Vector) -> None:
    products = new_total(row)
    for j in columns(row):
        products += inside(row, j, load(grad, j) * load(y, j), 0.0)
    along = row_sum(row, 0, 0, products)
    for j in columns(row):
        prefetch(grad, j)
        prefetch(y, j)
        store(d_x, j, scale * load(y, j) * (load(grad, j) - along))
