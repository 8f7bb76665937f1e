"""Copies, casts and row look-ups."""

from dataclasses import replace
from functools import partial
from typing import Any

from nkern.arrays import adapters, transfer
from nkern.arrays.adapters import AnyArray
from nkern.arrays.array import Array, ArrayOps
from nkern.core import dtypes, hooks, strides
from nkern.core.dtypes import BOOL, FLOAT32, HELD, INTEGERS, STORED, DType, DTypeLike, as_dtype
from nkern.core.scalars import is_number
from nkern.dispatch.op import Op
from nkern.errors import DeviceError, DTypeError, ShapeError, gradient_lost, kind_of
from nkern.ir.formats import QUANTIZED, Format
from nkern.ir.matmul import one_matrix
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.schema import Axes, shaped
from nkern.ir.task import MapTask
from nkern.matrices import Quantized
from nkern.ops import checks, quantize

__all__ = ["copy", "take"]


def _plan_take(plan: Plan, *, table: Operand, indices: Operand) -> None:
    checks.floats(plan, table)
    _check_table(table.shape)
    checks.indices(plan, indices, table.shape[0])
    shape = (*indices.shape, table.shape[1])
    y = plan.result(shape, table.dtype, checks.compatible_dtypes(table.dtype), in_place=False)
    plan.moves(table, indices.size)
    _gather(plan, table, indices, y)


def _plan_take_quantized(form: Format, plan: Plan, sizes: Any, *, indices: Operand, **parts: Operand) -> None:
    """The rows of each part are gathered into a small matrix, which is decoded. One out of range has NaN scales."""
    table = quantize.stored_weight(plan, form, sizes, "table", parts)
    checks.indices(plan, indices, table.shape[0])
    shape = (*indices.shape, table.shape[1])
    y = plan.result(shape, FLOAT32, checks.compatible_dtypes(FLOAT32), in_place=False)
    if not y.size:
        return

    def gathered(part: Operand) -> Operand:
        plan.moves(part, indices.size)
        few = plan.scratch((indices.size, *part.shape[1:]), part.dtype)
        rows = part if part.shape[1:] else part.unsqueezed()
        extent = (*indices.shape, rows.shape[1])
        _gather(plan, rows, indices, few.view(extent, strides.packed(extent, part.dtype.itemsize)))
        return few

    few = {part: x if part.per == "column" else gathered(x) for part, x in table.parts.items()}
    y = one_matrix(y, plan.contiguous_output)
    rows = y.view(y.shape[2:], y.strides[2:])
    quantize.decode(plan, replace(table, shape=(indices.size, table.shape[1]), parts=few), rows)


def _gather(plan: Plan, table: Operand, indices: Operand, y: Operand) -> None:
    inputs: Operands = {"indices": indices.unsqueezed(), "table": table.stepping(0, indexed=True)}
    kernel = "movement.take_codes" if table.dtype == dtypes.UINT8 else "movement.take"  # Bytes have no NaN.
    plan.map(MapTask(kernel, y.shape, inputs, {"y": y}), keep_rows=True)


_TAKE = Op("take", _plan_take, "table indices", family="movement")
_TAKE_QUANTIZED = {
    name: Op(
        "take",
        partial(_plan_take_quantized, form),
        f"{quantize.part_names(form, 'table')} indices",
        {"sizes": Axes},
        family="movement",
        variant=name,
    )
    for name, form in QUANTIZED.items()
}


def copy(x: AnyArray, *, dtype: DTypeLike = None, out: AnyArray = None) -> AnyArray:
    """A contiguous copy of `x`, or `x` written to `out`, which may be any view on any device.

    Casts go between any two dtypes. Floats round to nearest even. Floats become integers by dropping the
    fraction and saturating, with NaN as 0; integers narrow by wrapping. Only a bool gives a bool.

    >>> nk.copy(np.array([[1.5, 2.5], [3.5, 4.5]]).T, dtype="float16")
    array([[1.5, 3.5],
           [2.5, 4.5]], dtype=float16)
    """
    try:
        return _COPY.run((x,), (dtype,), out)
    except DeviceError:
        if out is None or transfer.locate(x, "copy: x") is transfer.locate(out, "copy: out"):
            raise
    if adapters.is_tracked(x):
        raise gradient_lost("copy: x")
    destination = adapters.share(out, "copy: out")._layout
    moved = transfer.converted(adapters.share(x, "copy: x"), destination.dtype, destination.device)
    return _COPY.run((moved,), (dtype,), out)


def take(table: AnyArray | Quantized, indices: AnyArray, *, out: AnyArray = None) -> AnyArray:
    """`table[indices]`: rows of a 2-D floating table, in an array of shape `(*indices.shape, width)`.

    `indices` is an integer, a list or an integer array, and runs from 0: negative indices are out of range. Indices
    on the host are checked, raising IndexError, and uploaded if need be. For one out of range on a GPU or in a
    replayed graph, the row is NaN. The rows of a quantised matrix come as float32, unless `out` has another dtype.

    >>> nk.take(np.array([[0.0, 1.0], [2.0, 3.0]]), [1, 1, 0])
    array([[2., 3.],
           [2., 3.],
           [0., 1.]])
    """
    if isinstance(table, Quantized):
        return _TAKE_QUANTIZED[table.format].run((*table._arrays, _beside(table.codes, indices)), (table._sizes,), out)
    return _TAKE.run((table, _beside(table, indices)), (), out)


def _beside(table: AnyArray, indices: Any) -> AnyArray:
    """`indices` as the op takes them. Finding an array's layout would take as long as a small look-up."""
    is_there = hasattr(indices, "device") and indices.device == getattr(table, "device", None)
    if is_there and adapters.is_array(indices) and dtypes.element_type(indices.dtype, "take: indices") in INTEGERS:
        return indices
    device = transfer.locate(indices, "take: indices") if adapters.is_array(indices) else None
    is_readable = device is None or (device.name == "cpu" and not hooks.is_recording(device))
    return _checked_indices(table, indices) if is_readable else indices


def _check_table(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ShapeError(f"take: table has shape {shape}, expected 2 axes")


def _checked_indices(table: AnyArray, indices: Any) -> AnyArray:
    layout = adapters.layout_of(table, "take: table")
    _check_table(layout.shape)
    if adapters.is_array(indices):
        host = transfer.to_numpy(indices)
    elif isinstance(indices, list | tuple | range) or is_number(indices):
        host = transfer.from_lists(indices, "take: indices")
        host = host if host.size else host.astype(dtypes.INT64)
    else:
        raise TypeError(f"take: indices is {kind_of(indices)}, expected a list or an integer array")
    if host.dtype.kind not in "iu":
        raise DTypeError(f"take: indices is {host.dtype}, expected integers")
    checks.in_range("take: indices", host, layout.shape[0])
    host = host if host.dtype in INTEGERS else host.astype(dtypes.INT64)
    return host if layout.device.name == "cpu" else transfer.asarray(host, device=layout.device.name)


def _plan_copy(plan: Plan, dtype: DTypeLike, *, x: Operand) -> None:
    as_dtype(x.dtype, "copy: x", HELD)
    casts = HELD if x.dtype == BOOL else STORED
    allowed = casts if dtype is None else (as_dtype(dtype, "copy: dtype", casts),)
    result = x.dtype if dtype is None else allowed[0]
    plan.device.check_dtype(result, "copy: dtype")
    plan.copy(x, plan.result(x.shape, result, allowed, origin="" if dtype is None else "dtype"))


_COPY = Op(
    "copy", _plan_copy, "x", {"dtype": DType}, family="movement", shapes=lambda x, dtype: shaped(x, x.shape, dtype)
)


Array._ops = ArrayOps(lambda x, dtype=None: _COPY.run((x,), (dtype,), None), transfer.to_numpy, transfer.asarray)
