"""Reading a weight through its decoder."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Matrix, Place, ThreadLayout
from nkern.cuda.params.matmul import TileScheduler, WorkTile
from nkern.cuda.params.quantized import Plane, Weights
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.codes import load_stored, widened
from nkern.cuda.primitives.layout import at, located, moved, placed, single
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.threads import block_index
from nkern.cuda.primitives.tile import as_row, filled, first_given, static_map
from nkern.cuda.templates.scheduler import distance_to, work_tile


@cuda.jit(device=True, forceinline=True)
def load_row_factors(weights: Weights, n: Place) -> Any:
    return static_map(_for_rows, weights.by_row, (n,))


@cuda.jit(device=True, forceinline=True)
def _for_rows(vector: Matrix, n: Place) -> Tile:
    return load(at(vector, n, single(0)))


@cuda.jit(device=True, forceinline=True)
def load_by_column(plane: Plane, k: Place) -> Tile:
    return as_row(load(located(plane, single(0), k)))


@cuda.jit(device=True, forceinline=True)
def stored_factors(weights: Weights, n: Place, k: Place) -> Any:
    return static_map(_stored, weights.factors, (n, k))


@cuda.jit(device=True, forceinline=True)
def _stored(plane: Plane, n: Place, k: Place) -> Any:
    return load_stored(located(plane, n, k)), plane.matrix.spec


@cuda.jit(device=True, forceinline=True)
def multiplied_out(weights: Weights, stored: Any) -> tuple[Tile, Tile]:
    """The blocks' scales and offsets."""
    scale, super_scale, offset, super_offset = static_map(_widened, stored, ())
    scale = (scale - weights.coding.scale_zero) * first_given(super_scale, 1.0)
    return scale, filled(scale, first_given(offset, -0.0) * first_given(super_offset, 1.0))


@cuda.jit(device=True, forceinline=True)
def _widened(stored: Any) -> Tile:
    return widened(stored[0], stored[1])


@cuda.jit(device=True, forceinline=True)
def moved_plane(plane: Plane, distance: int) -> Plane:
    return Plane(moved(plane.matrix, distance), plane.cover, plane.runs, plane.boxing)


@cuda.jit(device=True, forceinline=True)
def moved_weights(weights: Weights, distance: int) -> Weights:
    planes = static_map(moved_plane, weights.planes, (distance,))
    factors = static_map(moved_plane, weights.factors, (distance,))
    return Weights(planes, factors, weights.by_row, weights.decoder, weights.coding)


@cuda.jit(device=True, forceinline=True)
def selected_weights(weights: Weights, work: WorkTile) -> Weights:
    return moved_weights(weights, distance_to(weights.planes[0].matrix, work))


@cuda.jit(device=True, forceinline=True)
def run_dequant(scheduler: TileScheduler, layout: ThreadLayout, weights: Weights, y: Matrix) -> None:
    """Write the weights themselves. A thread has one vector of each of a few rows."""
    work = work_tile(scheduler, block_index())
    n, k = placed(layout.rows, work.row), single(placed(layout.columns, work.column).first)
    store(at(y, n, k), weights.decoder(weights, load_row_factors(weights, n), n, k))
