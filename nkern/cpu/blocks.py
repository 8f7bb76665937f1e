"""The template of every product: a kernel sums a block of results, and the epilogue finishes it while it is in cache.

How the results are cut into blocks has no bearing on the order of any sum, so the number of threads changes no bits.
"""

from typing import Any

from nkern.cpu.memory import load, load_or, store
from nkern.cpu.records import Block, Blocking, Epilogue, Factors, Line, Stored, Vector
from nkern.cpu.templates import entry, seek
from nkern.cpu.vector import each, inlined


@inlined
def run_product(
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
        block, place = Block(top, bottom, left, right, cut.depth, chunk), (matrix, (matrix // cut.heads,), 0)
        weights = Stored(each(seek, weight.parts, place), weight.decoder, weight.bits)
        kernel(block, seek(x, *place), weights, sums, *extras)
        ends = each(seek, (epilogue.bias, epilogue.residual, epilogue.y), place)
        for m in range(top, bottom):
            bias, residual, y = each(entry, ends, (m, right))
            for n in range(left, right, cut.lanes):
                total = _restored(load(entry(sums, m - top, 0), n - left), epilogue.factors, m, n, right)
                total = epilogue.activation(total + load_or(bias, n, -0.0), epilogue.parameter)
                store(y, n, total + load_or(residual, n, -0.0))
        strip += count


@inlined
def own(scratch: Line, chunk: int) -> Line:
    """A chunk's part of `scratch`."""
    return seek(scratch, chunk, (0,), 0)


@inlined
def identity(x: Vector, _: Vector) -> Vector:
    return x


@inlined
def _restored(total: Vector, factors: Factors | None, m: int, n: int, stop: int) -> Vector:
    if factors is None:
        return total
    ry, my = load(entry(factors.ry, 0, stop), n), load(entry(factors.my, 0, stop), n)
    return total * ry + my * load(entry(factors.totals, m, 1), 0) + load(entry(factors.offsets, m, 1), 0)


@inlined
def clamped(offset: int, first: int, stop: int) -> int:
    """A tile that hangs over the edge repeats its last row, and the surplus sums are never stored."""
    return min(first + offset, stop - 1)
