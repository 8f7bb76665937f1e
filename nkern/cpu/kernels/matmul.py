"""The steps around a matmul template."""

from numba import njit

from nkern.cpu.params.rows import Line, Row, Vector
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.totals import new_total
from nkern.cpu.primitives.vector import INLINE
from nkern.cpu.templates.reductions import columns, inside, row_sum

Maybe = Line | None


@njit(**INLINE)
def int8_inputs(row: Row, x: Line, mx: Line, rx: Line, scaled: Maybe, totals: Maybe, offsets: Maybe) -> None:
    """Takes int8's scales and minima out of the loop over weights: see `Factors`."""
    terms = products = new_total(row)
    for j in columns(row):
        v = inside(row, j, load(x, j), 0.0)
        terms += v
        products += inside(row, j, v * load(mx, j), 0.0)
        store(scaled, j, v * (1 / 255) * load(rx, j))
    store(totals, 0, row_sum(row, 0, 0, terms))
    store(offsets, 0, row_sum(row, 0, 1, products))


@njit(**INLINE)
def identity(x: Vector) -> Vector:
    return x
