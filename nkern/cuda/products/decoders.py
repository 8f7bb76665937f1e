"""Each format's weights at rows `n`, in one run from column `k`. A new format is one function here."""

from typing import Any

from nkern.cuda.cursors import quotient
from nkern.cuda.engines import load_biased, load_levels
from nkern.cuda.maths import fma
from nkern.cuda.memory import load
from nkern.cuda.products.places import at, single
from nkern.cuda.products.records import Matrix, Place, Weights
from nkern.cuda.records import Divisor, Tile
from nkern.cuda.tile import as_integer, as_tile, each, inlined


@inlined
def dense(n: Place, k: int, values: Matrix) -> Tile:
    return load(at(values, n, single(k)))


@inlined
def int8(n: Place, k: int, codes: Matrix, my: Tile, ry: Tile, mx: Matrix, rx: Matrix, bias: Tile) -> Tile:
    unit = ry * (1 / 255)
    scaled = fma(load_biased(at(codes, n, single(k)), bias), unit, unit * -bias)
    return scaled * load(at(rx, single(0), single(k))) + (my + load(at(mx, single(0), single(k))))


@inlined
def nf4(n: Place, k: int, codes: Matrix, absmax: Matrix, block_size: Divisor, levels: Any) -> Tile:
    scales = load(at(absmax, n, single(as_integer(quotient(as_tile(k), block_size)))))
    return load_levels(at(codes, n, single(k >> 1)), k, levels) * scales


@inlined
def decoder_arguments(weights: Weights, n: Place) -> Any:
    """What the decoder takes after the codes."""
    return each(_for_rows, weights.by_row, (n,)) + weights.parts + weights.extras


@inlined
def _for_rows(vector: Matrix, n: Place) -> Tile:
    return load(at(vector, n, single(0)))
