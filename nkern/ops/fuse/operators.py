"""`Array`'s operators, ufuncs and reductions, each a fused function of one operation.

What no kernel does is left to NumPy on the CPU, and is an error on a GPU.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.arrays import adapters, transfer
from nkern.arrays.array import Array
from nkern.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HELD, INT64, INTEGERS, UINT8, DType, DTypeLike
from nkern.core.scalars import is_number
from nkern.errors import DeviceError, DTypeError, ShapeError, gradient_lost, kind_of
from nkern.ops import checks
from nkern.ops.fuse.expression import COMPARISONS
from nkern.ops.fuse.function import Fused
from nkern.ops.fuse.tracer import FUNCTIONS, UFUNCS
from nkern.ops.matmul import matmul
from nkern.ops.movement import copy

_EXACT = 1 << 24  # Kernels compute in float32, which holds every integer up to this.
_USUAL_POWERS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)
_METHODS = FUNCTIONS | {getattr(np, name): name for name in ("any", "all", "astype", "copy", "reshape", "transpose")}
_MOST_ARGUMENTS = {"clip": 3, "copy": 1}


class _Lacking(DTypeError):
    """No kernel does this."""


def _fused(name: str, function: Callable[..., Any]) -> Fused:
    function.__name__ = name
    return Fused(function)


_ELEMENTWISE = {name: Fused(ufunc) for ufunc, name in UFUNCS.items()} | {"where": Fused(np.where)}
_POWERS = {power: _fused("power", lambda x, power=power: x**power) for power in _USUAL_POWERS}
_ARE_EQUAL = _fused("equal", lambda a, b: (a == b).min(-1))
_REDUCTIONS = {
    name: _fused(name, lambda x, name=name: getattr(x, name)(-1)) for name in ("sum", "mean", "var", "max", "min")
} | {"any": _fused("any", lambda x: (x != 0).sum(-1) > 0), "all": _fused("all", lambda x: (x == 0).sum(-1) == 0)}
_DERIVED: dict[np.ufunc, Callable[..., Any]] = {
    np.logical_and: lambda a, b: (a != 0) & (b != 0),
    np.logical_or: lambda a, b: (a != 0) | (b != 0),
    np.logical_not: lambda x: x == 0,
    np.isnan: lambda x: ~(x <= math.inf),
    np.isfinite: lambda x: (x > -math.inf) & (x < math.inf),
    np.matmul: lambda a, b: _product(a, b),
}


def ufunc(called: np.ufunc, method: str, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """A call that starts with an ndarray is NumPy's, as a result is of the first array's library."""
    outs = named.get("out", ())
    if any(hasattr(x, "__array_ufunc__") and not adapters.is_array(x) for x in args):
        return NotImplemented
    try:
        if method != "__call__" or named.keys() - {"out"} or not (called in UFUNCS or called in _DERIVED):
            raise _lacking(f"{called.__name__}.{method}".removesuffix(".__call__"), named.keys() - {"out"})
        if isinstance(args[0], np.ndarray) and args[0].ndim and _are_on_host((args, outs)):
            raise _Lacking
        if called in _DERIVED:
            return _written(_DERIVED[called](*_operands(args)), *outs)
        return _elementwise(UFUNCS[called], _operands(args), *outs)
    except _Lacking as error:
        result = _with_numpy(getattr(called, method), args, named, error)
        return outs[0] if len(outs) == 1 else result


def function(called: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    name, has_array = _METHODS.get(called), bool(args) and isinstance(args[0], Array)
    try:
        if called in (np.shape, np.ndim, np.size, np.result_type):
            blanks = (np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Array) else x for x in args)
            return called(*blanks, **named)
        if name == "where" and len(args) == 3:
            return _elementwise(name, _operands(args))
        bounds = {"min", "max", "a_min", "a_max"} if name == "clip" else set()
        others = named.keys() - {"axis", "keepdims"} - bounds
        if name in (None, "where") or not has_array or others or len(args) > _MOST_ARGUMENTS.get(name, 2):
            raise _lacking(called.__name__, others if name else ())
        return getattr(args[0], name)(*args[1:], **{key.removeprefix("a_"): value for key, value in named.items()})
    except _Lacking as error:
        return _with_numpy(called, args, named, error)


def reduced(name: str, x: Array, axis: Any, keepdims: bool) -> Any:
    """Other axes than the last are moved there, by a copy if they must be joined."""
    try:
        axes = np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    except ValueError as error:
        raise ShapeError(f"{name}: {error}") from None
    kept, width = [each for each in range(x.ndim) if each not in axes], math.prod(x.shape[each] for each in axes)
    counts = name == "sum" and x.dtype == BOOL
    rounds = name in ("sum", "max", "min") or (name in ("mean", "var") and x.device == "cpu")
    if (x.dtype in INTEGERS and rounds) or (counts and width > _EXACT):
        return _with_numpy(getattr(np, name), (x, axis), {"keepdims": keepdims}, _inexact(name, x.dtype))
    y = _REDUCTIONS[name](x.transpose(*kept, *sorted(axes)).reshape((*(x.shape[each] for each in kept), width)))
    y = converted(y, INT64) if counts else y
    return y.reshape(tuple(1 if i in axes else size for i, size in enumerate(x.shape))) if keepdims else y


def converted(x: Array, dtype: DTypeLike) -> Array:
    return _ELEMENTWISE["not_equal"](x, 0) if dtype in (bool, "bool", BOOL) else copy(x, dtype=dtype)


def assign(x: Array, index: Any, value: Any) -> None:
    if adapters.is_tracked(value):
        raise gradient_lost("assignment: the value")
    if isinstance(index, Array | np.ndarray) and index.dtype == BOOL:
        if index.shape != x.shape or np.shape(value):
            shapes = f"the mask has shape {index.shape} and the value {np.shape(value)}"
            raise ShapeError(f"assignment: {shapes}, expected {x.shape} and (); see np.where")
        try:
            y = _elementwise("where", _operands((index, value, x)))
        except _Lacking as error:
            y = transfer.asarray(_with_numpy(np.where, (index, value, x), {}, error))
        _written(y, x, is_assignment=True)
    else:
        y = transfer.asarray(value if adapters.is_array(value) else np.array(value, x.dtype))
        _written(y, x[index], is_assignment=True)


def _written(y: Array, out: Any = None, *, is_assignment: bool = False) -> Any:
    """`out`, with `y` broadcast to it. An assignment also casts in any way, and moves between devices."""
    if out is None:
        return y
    view = transfer.asarray(out)
    if not (is_assignment or view.dtype in FLOATS or np.can_cast(y.dtype, view.dtype, "same_kind")):
        raise DTypeError(f"out is {view.dtype}, expected a dtype that holds the result's {y.dtype}")
    extra = max(y.ndim - view.ndim, 0)
    if not checks.broadcasts_to(y.shape, (1,) * extra + view.shape):
        raise ShapeError(f"assignment: the value has shape {y.shape}, expected one that broadcasts to {view.shape}")
    y = converted(y, BOOL) if view.dtype == BOOL != y.dtype else y
    y = transfer.converted(y, view.dtype, view._layout.device) if is_assignment and y.device != view.device else y
    if y.device != view.device:
        raise DeviceError(f"out is on {view.device} but the result is on {y.device}; move one with nkern.asarray")
    copy(y._view(np.broadcast_to(y[(0,) * extra]._fake_ndarray(), view.shape)), out=view)
    return out


def _operands(args: tuple[Any, ...]) -> list[Any]:
    """As Arrays and Python numbers. A list goes to the first Array's device."""

    def operand(x: Any) -> Any:
        if isinstance(x, Array | int | float):
            return x
        if isinstance(x, np.generic | np.ndarray) and not x.ndim:
            return operand(x.item())
        if isinstance(x, list | tuple):
            first = next(each for each in args if isinstance(each, Array))
            return transfer.asarray(x, dtype=FLOAT64 if first.dtype == FLOAT64 else None, device=first.device)
        if adapters.is_tracked(x):
            raise gradient_lost("an nkern.Array's operand")
        if is_number(x):
            return float(x)
        if not adapters.is_array(x) or (
            isinstance(x, np.ndarray) and (type(x) is not np.ndarray or x.dtype not in HELD)
        ):
            found = f"{kind_of(x)} of {x.dtype}" if hasattr(x, "dtype") else kind_of(x)
            raise _Lacking(f"an operand is {found}, expected a real number, or an array that nkern.asarray has made")
        return transfer.asarray(x)

    return [operand(x) for x in args]


def _promoted(args: list[Any]) -> tuple[list[Any], DType | None]:
    """With every floating array in the one dtype that holds them all, if there are any."""
    floats = {x.dtype for x in args if isinstance(x, Array) and x.dtype in FLOATS}
    if len(floats) < 2:
        return args, next(iter(floats), None)
    common = FLOAT64 if FLOAT64 in floats else FLOAT32
    return [x.astype(common) if isinstance(x, Array) and x.dtype in floats - {common} else x for x in args], common


def _elementwise(name: str, args: list[Any], out: Any = None) -> Any:
    masks = [args.pop(0)] if name == "where" else []
    masks = [converted(x, BOOL) if isinstance(x, Array) and x.dtype in FLOATS else x for x in masks]
    args, dtype = _promoted(args)
    if dtype is not None and _has_integers_on_host(args):
        raise _Lacking
    if dtype is None:
        return _written(_without_floats(name, masks, args), out)
    if name in COMPARISONS:  # NumPy rounds a Python number to the array's dtype.
        with np.errstate(over="ignore"):
            args, dtype = [x if isinstance(x, Array) else float(dtype.type(x)) for x in args], BOOL
    if name == "power" and not isinstance(args[1], Array) and args[1] in _POWERS:
        run = functools.partial(_POWERS[args[1]], args[0])
    else:
        run = functools.partial(_ELEMENTWISE[name], *masks, *args)
    is_alike = isinstance(out, Array) and out.dtype == dtype and any(out.shape == np.shape(x) for x in args)
    return run(out=out) if is_alike else _written(run(), out)


def _without_floats(name: str, masks: list[Any], args: list[Any]) -> Any:
    """Of bools and integers. Where NumPy's result is exact, so is this one."""
    samples = [np.ones(1, x.dtype) if isinstance(x, Array) else x for x in args]
    with np.errstate(all="ignore"):
        kind = getattr(np, name)(*[True] * len(masks), *samples).dtype.kind
    integers = [x.dtype for x in args if isinstance(x, Array) and x.dtype in INTEGERS]
    is_rounded = any(map(_passes_for_another_integer, (x for x in args if not isinstance(x, Array))))
    is_exact = not is_rounded and (len(integers) <= (name in COMPARISONS)) and (kind == "b" or name != "power")
    if (kind == "f" and not _has_integers_on_host(args)) or (kind != "f" and is_exact):
        y = _ELEMENTWISE[name](*masks, *args)
        return converted(y, INT64) if kind in "iu" else y
    if name in ("equal", "not_equal") and not any(isinstance(x, float) for x in args):
        device = next(x.device for x in args if isinstance(x, Array))
        y = _ARE_EQUAL(*(_bytes_of(transfer.asarray(x, dtype=INT64, device=device)) for x in args))
        return y if name == "equal" else ~y
    raise _inexact(name, integers[0] if integers else BOOL)


def _passes_for_another_integer(number: float) -> bool:
    if abs(number) >= _EXACT:
        return abs(number) < math.inf
    return (single := float(np.float32(number))).is_integer() and single != number


def _has_integers_on_host(args: list[Any]) -> bool:
    """NumPy would make float64 of them, and there it can."""
    return _are_on_host(args) and any(isinstance(x, Array) and x.dtype in INTEGERS for x in args)


def _bytes_of(x: Array) -> Array:
    layout = x._layout._replace(dtype=UINT8, shape=(*x.shape, x.dtype.itemsize), strides=(*x._layout.strides, 1))
    return Array._over(layout, x._address, x._owner, False, x._borrowed)


def _product(a: Any, b: Any) -> Array:
    """A vector stands for a matrix of one row, or of one column."""
    if not (np.ndim(a) and np.ndim(b)):
        raise ShapeError(f"matmul: the operands have shapes {np.shape(a)} and {np.shape(b)}, expected 1 or more axes")
    (a, b), dtype = _promoted([a, b])
    if dtype is None:
        raise _inexact("matmul", a.dtype)
    a, b = (x if x.dtype == dtype else x.astype(dtype) for x in (a, b))
    y = matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return y[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


def _lacking(name: str, options: Any) -> _Lacking:
    form = f" with {', '.join(sorted(options))}" if options else ""
    return _Lacking(f"np.{name}{form} has no kernel for an array on a GPU; fetch it with nkern.to_numpy")


def _inexact(name: str, dtype: DType) -> _Lacking:
    return _Lacking(f"{name}: the array is {dtype}, expected floats on a GPU; convert it with astype, or see to_numpy")


def _are_on_host(tree: Any) -> bool:
    if isinstance(tree, list | tuple):
        return all(map(_are_on_host, tree))
    return not isinstance(tree, Array) or tree.device == "cpu"


def _with_numpy(called: Callable[..., Any], args: Any, named: dict[str, Any], error: _Lacking) -> Any:
    def shared(tree: Any) -> Any:
        if type(tree) in (list, tuple):
            return type(tree)(map(shared, tree))
        return transfer.to_numpy(tree) if isinstance(tree, Array) else tree

    if not _are_on_host((args, [*named.values()])):
        raise DTypeError(*error.args) from None
    return called(*shared(args), **{key: shared(value) for key, value in named.items()})
