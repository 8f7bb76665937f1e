"""Copies, casts and row look-ups."""

from dataclasses import replace
from typing import Any

import numpy as np

from nkern import dtypes, watching
from nkern.arrays import adapters, transfer
from nkern.dispatch import Op
from nkern.dtypes import DTypeLike
from nkern.errors import DeviceError, DTypeError, ShapeError, gradient_lost, kind_of
from nkern.ops import AnyArray, checks
from nkern.plan import Plan
from nkern.tasks import Operand, Operands, Task


def _plan_take(plan: Plan, *, table: Operand, indices: Operand) -> None:
    checks.floats(plan, table)
    checks.has_dtype(plan, indices, dtypes.INTEGERS)
    _check_table(table.shape)
    (rows, width), (pitch, step) = table.shape, table.strides
    shape = (*indices.shape, width)
    y = plan.result(shape, table.dtype, checks.peers(table.dtype), in_place=False)
    plan.moves(table, indices.size)
    inputs: Operands = {
        "indices": indices.unsqueezed(),
        "table": replace(table.view((width,), (step,)), depth=rows, pitch=pitch),
    }
    plan.map(Task("movement.take", shape, inputs, {"y": y}), keep_rows=True)


_TAKE = Op("take", _plan_take, "table indices")


def copy(x: AnyArray, *, dtype: DTypeLike = None, out: AnyArray = None) -> AnyArray:
    """A contiguous copy of `x`, or `x` written to `out`, which may be any view on any device.

    Casts go between any two dtypes. Floats round to nearest even. Floats become integers by dropping the
    fraction and saturating, with NaN as 0; integers narrow by wrapping.

    >>> nk.copy(np.array([[1.5, 2.5], [3.5, 4.5]]).T, dtype="float16")
    array([[1.5, 3.5],
           [2.5, 4.5]], dtype=float16)
    """
    try:
        return transfer.COPY.run((x,), (dtype,), out)
    except DeviceError:
        if out is None or transfer.locate(x, "copy: x") is transfer.locate(out, "copy: out"):
            raise
    if adapters.is_tracked(x):
        raise gradient_lost("copy: x")
    destination = adapters.share(out, "copy: out")._layout
    moved = transfer.converted(adapters.share(x, "copy: x"), destination.dtype, destination.device)
    return transfer.COPY.run((moved,), (dtype,), out)


def take(table: AnyArray, indices: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`table[indices]`: rows of a 2-D floating table, in an array of shape `(*indices.shape, width)`.

    `indices` is an integer, a list or an integer array, and runs from 0: negative indices are out of range. Indices
    on the host are checked, raising IndexError, and uploaded if need be. For one out of range on a GPU or in a
    replayed graph, the row is NaN.

    >>> nk.take(np.array([[0.0, 1.0], [2.0, 3.0]]), [1, 1, 0])
    array([[2., 3.],
           [2., 3.],
           [0., 1.]])
    """
    if _are_plainly_in_range(table, indices):
        return _TAKE.run((table, indices), (), out)
    device = transfer.locate(indices, "take: indices") if adapters.is_array(indices) else None
    if device is None or (device.name == "cpu" and not watching.is_recording(device)):
        indices = _checked_indices(table, indices)
    return _TAKE.run((table, indices), (), out)


def _are_plainly_in_range(table: AnyArray, indices: Any) -> bool:
    """For the usual NumPy arrays, where the whole check would take as long as the look-up."""
    if type(table) is not np.ndarray or type(indices) is not np.ndarray or indices.dtype != dtypes.INT64:
        return False
    unsigned = indices.view(np.uint64)  # `argmax` has a third of the overhead of `max`.
    return table.ndim == 2 and indices.size > 0 and unsigned.item(unsigned.argmax()) < len(table)


def _check_table(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ShapeError(f"take: table has shape {shape}, expected 2 axes")


def _checked_indices(table: AnyArray, indices: Any) -> AnyArray:
    layout = adapters.layout_of(table, "take: table")
    _check_table(layout.shape)
    if adapters.is_array(indices):
        host = transfer.to_numpy(indices)
    elif isinstance(indices, list | tuple | range) or checks.is_number(indices):
        host = transfer.from_lists(indices, "take: indices")
        host = host if host.size else host.astype(dtypes.INT64)
    else:
        raise TypeError(f"take: indices is {kind_of(indices)}, expected a list or an integer array")
    if host.dtype.kind not in "iu":
        raise DTypeError(f"take: indices is {host.dtype}, expected integers")
    rows = layout.shape[0]
    for index in (host.min(), host.max()) if host.size else ():
        if not 0 <= index < rows:
            raise IndexError(f"take: indices holds {index}, expected 0 <= index < {rows}")
    host = host if host.dtype in dtypes.INTEGERS else host.astype(dtypes.INT64)
    return host if layout.device.name == "cpu" else transfer.asarray(host, device=layout.device.name)
