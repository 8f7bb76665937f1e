"""Each format's weights at rows `n`, in one vector from column `k`."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Place
from nkern.cuda.params.quantized import Weights
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.codes import load_values
from nkern.cuda.primitives.layout import located
from nkern.cuda.primitives.maths import fma
from nkern.cuda.primitives.memory import load
from nkern.cuda.primitives.tile import rows_like, static_map, with_vec
from nkern.cuda.templates.dequant import load_by_column, multiplied_out, stored_factors


@cuda.jit(device=True, forceinline=True)
def dense(weights: Weights, row_factors: Any, n: Place, k: Place) -> Tile:
    return load(located(weights.planes[0], n, k))


@cuda.jit(device=True, forceinline=True)
def int8(weights: Weights, row_factors: Any, n: Place, k: Place) -> Tile:
    (codes, mx, rx), (my, ry), coding = weights.planes, row_factors, weights.coding
    values = rows_like(load_values(located(codes, n, k), None, k.first, coding.spec, coding.bias), n.steps)
    unit = ry * (1 / 255)
    return fma(values, unit, unit * -coding.origin) * load_by_column(rx, k) + (my + load_by_column(mx, k))


@cuda.jit(device=True, forceinline=True)
def blocks(weights: Weights, row_factors: Any, n: Place, k: Place) -> Tile:
    (codes, high), coding = static_map(located, weights.planes, (n, k)), weights.coding
    scale, offset = multiplied_out(weights, stored_factors(weights, n, k))
    scale, offset = with_vec(scale, 1), with_vec(offset, 1)  # A vector may lie in two blocks.
    values = rows_like(load_values(codes, high, k.first, coding.spec, coding.bias), scale)
    if coding.exact:
        return rows_like(fma(values - coding.origin, scale, offset), n.steps)
    return rows_like(fma(values, scale, offset - coding.origin * scale), n.steps)
