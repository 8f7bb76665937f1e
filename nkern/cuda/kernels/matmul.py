"""The steps around a matmul template."""

from typing import Any

from numba import cuda

from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.reductions import summed
from nkern.cuda.templates.epilogue import store_result

_BATCH = 4  # Splits whose loads are in flight together.


@cuda.jit(device=True, forceinline=True)
def identity(x: Tile) -> Tile:
    return x


@cuda.jit(device=True, forceinline=True)
def finish(partials: Cursor, bias: Cursor | None, residual: Cursor | None, y: Cursor, _: Any, function: Any) -> None:
    """The map that finishes a matmul that was split along K."""
    store_result(summed(partials, _BATCH), bias, residual, y, function)
