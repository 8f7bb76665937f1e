"""What becomes of a finished sum."""

from typing import Any

from nkern.cuda.memory import load_or, regrouped, store
from nkern.cuda.movement import summed
from nkern.cuda.products.places import at, selected
from nkern.cuda.products.records import Epilogue, Job, Place
from nkern.cuda.records import Cursor, Tile
from nkern.cuda.tile import each, inlined

_BATCH = 4  # Slices whose loads are in flight together.


@inlined
def _finish(sums: Tile, bias: Cursor | None, residual: Cursor | None, y: Cursor, activation: Any) -> None:
    store(y, activation(sums + load_or(bias, -0.0), sums) + load_or(residual, -0.0))


@inlined
def finish(epilogue: Epilogue, job: Job, sums: Tile, rows: Place, columns: Place) -> None:
    bias, residual, y = each(at, each(selected, epilogue.matrices, (job,)), (rows, columns))
    _finish(regrouped(sums, y), bias, residual, y, epilogue.activation)


@inlined
def join(
    slices: Cursor,
    bias: Cursor | None,
    residual: Cursor | None,
    y: Cursor,
    parameter: Tile,
    function: Any,
    gradient: Any,
) -> None:
    """The map that finishes a product whose depth was sliced."""
    _finish(summed(slices, _BATCH), bias, residual, y, function)
