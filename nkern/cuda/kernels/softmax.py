"""Softmax, its logarithm, and their gradients. A thread stores only where it has loaded, so they can run in place."""

import math

from numba import cuda

from nkern.cuda.params.views import Cursor, Row, Tile
from nkern.cuda.primitives.maths import exp, fma, log
from nkern.cuda.primitives.memory import load, load_or, store
from nkern.cuda.primitives.reductions import row_max, row_sums
from nkern.cuda.templates.rows import inside


@cuda.jit(device=True, forceinline=True)
def softmax(row: Row, x: Cursor, mask: Cursor | None, y: Cursor | None, scale: Tile) -> None:
    # Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
    logits = inside(row, fma(load(x), scale, load_or(mask, 0.0)), -math.inf)
    masses = exp(logits - row_max(row, 0, logits))
    (mass,) = row_sums(row, 1, (masses,))
    store(y, masses * (1 / mass))


@cuda.jit(device=True, forceinline=True)
def softmax_bwd(row: Row, grad: Cursor, y: Cursor, d_x: Cursor | None, scale: Tile) -> None:
    g, share = load(grad), load(y)
    (dot_dy_y,) = row_sums(row, 0, (g * share,))
    store(d_x, scale * share * (g - dot_dy_y))


@cuda.jit(device=True, forceinline=True)
def log_softmax(row: Row, x: Cursor, y: Cursor | None) -> None:
    logits = inside(row, load(x), -math.inf)
    logits = logits - row_max(row, 0, logits)
    (mass,) = row_sums(row, 1, (exp(logits),))
    store(y, logits - log(mass))


@cuda.jit(device=True, forceinline=True)
def log_softmax_bwd(row: Row, grad: Cursor, y: Cursor, d_x: Cursor | None) -> None:
    g, share = load(grad), exp(load(y))
    (sum_dy,) = row_sums(row, 0, (g,))
    store(d_x, g - share * sum_dy)
