"""What becomes of a finished sum."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Place
from nkern.cuda.params.matmul import Epilogue, WorkTile
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.layout import at
from nkern.cuda.primitives.memory import load_or, regrouped, store
from nkern.cuda.primitives.tile import static_map
from nkern.cuda.templates.scheduler import selected


@cuda.jit(device=True, forceinline=True)
def store_result(sums: Tile, bias: Cursor | None, residual: Cursor | None, y: Cursor, activation: Any) -> None:
    store(y, activation(sums + load_or(bias, -0.0)) + load_or(residual, -0.0))


@cuda.jit(device=True, forceinline=True)
def finish(epilogue: Epilogue, work: WorkTile, sums: Tile, rows: Place, columns: Place) -> None:
    bias, residual, y = static_map(at, static_map(selected, epilogue.matrices, (work,)), (rows, columns))
    store_result(regrouped(sums, y), bias, residual, y, epilogue.activation)
