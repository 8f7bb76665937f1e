"""Each format's weights at rows `n`, in one vector from column `k`."""

from numba import cuda

from nkern.cuda.params.layout import Matrix, Place
from nkern.cuda.params.matmul import Coding
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.codes import load_biased, load_levels
from nkern.cuda.primitives.cursors import quotient
from nkern.cuda.primitives.layout import at, single
from nkern.cuda.primitives.maths import fma
from nkern.cuda.primitives.memory import load
from nkern.cuda.primitives.tile import as_integer, as_tile


@cuda.jit(device=True, forceinline=True)
def dense(n: Place, k: int, values: Matrix) -> Tile:
    return load(at(values, n, single(k)))


@cuda.jit(device=True, forceinline=True)
def int8(n: Place, k: int, codes: Matrix, my: Tile, ry: Tile, mx: Matrix, rx: Matrix, coding: Coding) -> Tile:
    unit, bias = ry * (1 / 255), coding.byte_bias
    scaled = fma(load_biased(at(codes, n, single(k)), bias), unit, unit * -bias)
    return scaled * load(at(rx, single(0), single(k))) + (my + load(at(mx, single(0), single(k))))


@cuda.jit(device=True, forceinline=True)
def nf4(n: Place, k: int, codes: Matrix, absmax: Matrix, coding: Coding) -> Tile:
    scales = load(at(absmax, n, single(as_integer(quotient(as_tile(k), coding.block_size)))))
    return load_levels(at(codes, n, single(k >> 1)), k, coding.levels) * scales
