"""The template of every matmul: a kernel sums a block of results, and the epilogue finishes it while it is in cache.

How the results are cut into blocks has no bearing on the order of any sum, so the number of threads changes no bits.
"""

from typing import Any

from numba import njit

from nkern.cpu.params.matmul import Block, Blocking, Epilogue, Factors, Stored
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry, own, seek
from nkern.cpu.primitives.memory import load, load_or, store
from nkern.cpu.primitives.vector import INLINE, static_map


@njit(**INLINE)
def run_matmul(
    chunk: int, cut: Blocking, kernel: Any, x: Line, weight: Stored, sums: Line, epilogue: Epilogue, extras: Any
) -> None:
    """Call `kernel(block, x, weight, sums, *extras)` for each block. Its sums go in the top left corner of `sums`."""
    sums = own(sums, chunk)
    bands, across = (cut.rows - 1) // cut.height + 1, (cut.columns - 1) // cut.grain + 1
    strip, stop = chunk * cut.share, min((chunk + 1) * cut.share, cut.strips)
    while strip < stop:
        band, first = divmod(strip, across)
        matrix, band = divmod(band, bands)
        count = min(across - first, stop - strip, cut.widest)
        top, left = band * cut.height, first * cut.grain
        bottom, right = min(top + cut.height, cut.rows), min(left + count * cut.grain, cut.columns)
        block, place = Block(top, bottom, left, right, cut.size_k, chunk), (matrix, (matrix // cut.heads,), 0)
        weights = Stored(static_map(seek, weight.parts, place), *weight[1:])
        kernel(block, seek(x, *place), weights, sums, *extras)
        ends = static_map(seek, (epilogue.bias, epilogue.residual, epilogue.y), place)
        for m in range(top, bottom):
            bias, residual, y = static_map(entry, ends, (m, right))
            for n in range(left, right, cut.lanes):
                total = _restored(load(entry(sums, m - top, 0), n - left), epilogue.factors, m, n, right)
                total = epilogue.activation(total + load_or(bias, n, -0.0))
                store(y, n, total + load_or(residual, n, -0.0))
        strip += count


@njit(**INLINE)
def _restored(total: Vector, factors: Factors | None, m: int, n: int, stop: int) -> Vector:
    if factors is None:
        return total
    ry, my = load(entry(factors.ry, 0, stop), n), load(entry(factors.my, 0, stop), n)
    return total * ry + my * load(entry(factors.totals, m, 1), 0) + load(entry(factors.offsets, m, 1), 0)


@njit(**INLINE)
def clamped(offset: int, first: int, stop: int) -> int:
    """A tile that hangs over the edge repeats its last row, and the surplus sums are never stored."""
    return min(first + offset, stop - 1)
