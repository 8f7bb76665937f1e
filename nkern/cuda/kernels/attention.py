"""From the products of q and k to logits, and their slope in the scaled products."""

from numba import cuda

from nkern.cuda.kernels.activation import tanh
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.maths import fma
from nkern.cuda.primitives.tile import filled


@cuda.jit(device=True, forceinline=True)
def unscaled(products: Tile, scale: Tile, cap: None) -> tuple[Tile, Tile]:
    """The scale is left to the exponential, where it costs nothing."""
    return products, filled(scale, 1.0)


@cuda.jit(device=True, forceinline=True)
def scaled(products: Tile, scale: Tile, cap: None) -> tuple[Tile, Tile]:
    # Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
    return fma(products, scale, 0.0), filled(scale, 1.0)


@cuda.jit(device=True, forceinline=True)
def capped(products: Tile, scale: Tile, cap: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
    limit, reciprocal = cap
    share = tanh(products * scale * reciprocal)
    return fma(share, limit, 0.0), 1 - share * share
