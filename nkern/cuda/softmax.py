"""Softmax and its gradient. A thread stores only where it has loaded, so a kernel can run in place."""

import math

from nkern.cuda.maths import exp, fma
from nkern.cuda.memory import load, load_or, store
from nkern.cuda.records import Cursor, Row, Tile
from nkern.cuda.reductions import row_max, row_sums
from nkern.cuda.templates import inside
from nkern.cuda.tile import inlined


@inlined
def softmax(row: Row, x: Cursor, mask: Cursor | None, y: Cursor | None, scale: Tile) -> None:
    # Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
    logits = inside(row, fma(load(x), scale, load_or(mask, 0.0)), -math.inf)
    masses = exp(logits - row_max(row, 0, logits))
    (mass,) = row_sums(row, 1, (masses,))
    store(y, masses * (1 / mass))


@inlined
def softmax_bwd(row: Row, grad: Cursor, y: Cursor, d_x: Cursor | None, scale: Tile) -> None:
    g, share = load(grad), load(y)
    (along,) = row_sums(row, 0, (g * share,))
    store(d_x, scale * share * (g - along))
