"""Reading a weight through its decoder."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Matrix, Place, ThreadLayout
from nkern.cuda.params.matmul import TileScheduler, Weights
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.layout import at, placed, single
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.threads import block_index
from nkern.cuda.primitives.tile import static_map
from nkern.cuda.templates.scheduler import work_tile


@cuda.jit(device=True, forceinline=True)
def decoder_arguments(weights: Weights, n: Place) -> Any:
    """What the decoder takes after the codes."""
    return static_map(_for_rows, weights.by_row, (n,)) + weights.parts + weights.extras


@cuda.jit(device=True, forceinline=True)
def _for_rows(vector: Matrix, n: Place) -> Tile:
    return load(at(vector, n, single(0)))


@cuda.jit(device=True, forceinline=True)
def run_dequant(scheduler: TileScheduler, layout: ThreadLayout, weights: Weights, y: Matrix) -> None:
    """Write the weights themselves. A thread has one vector of each of a few rows."""
    work = work_tile(scheduler, block_index())
    n, k = placed(layout.rows, work.row), placed(layout.columns, work.column).first
    store(at(y, n, single(k)), weights.decoder(n, k, weights.codes, *decoder_arguments(weights, n)))
