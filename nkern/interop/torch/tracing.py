"""What an op does while torch traces or watches it: call its custom op. Dynamo reads `traced`, so that stays plain."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nkern.arrays import adapters, torch_compat
from nkern.arrays.adapters import is_traced, is_tracked
from nkern.errors import gradient_lost
from nkern.interop.torch.options import to_torch
from nkern.ir.schema import Schema


class _Thread(threading.local):
    dispatches = False


_thread = _Thread()


@contextlib.contextmanager
def through_dispatcher(wanted: bool = True) -> Iterator[None]:
    """Leave the tensors that we cannot read to torch's dispatcher, which unwraps them for our custom ops."""
    before, _thread.dispatches = _thread.dispatches, wanted
    try:
        yield
    finally:
        _thread.dispatches = before


def is_intercepted(given: tuple[Any, ...]) -> bool:
    """Whether torch has something to say about an op on these arrays."""
    has_mode = torch_compat.has_dispatch_mode() or torch_compat.has_function_mode() or torch_compat.is_transforming()
    return bool(has_mode) or _thread.dispatches or any(map(is_traced, given))


def intercepted(op: Schema, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    if _thread.dispatches:
        with through_dispatcher(False):
            return traced(op, arrays, options, out)
    for name, x in zip(op.inputs, arrays):
        if x is not None and not is_traced(x):
            adapters.layout_of(x, f"{op.name}: {name}")
    must_be_seen = torch_compat.is_tracing() or any(map(is_traced, arrays))
    if _has_custom_op(op, arrays, out) and (must_be_seen or torch_compat.has_dispatch_mode()):
        return traced(op, arrays, options, out)
    if must_be_seen or any(map(is_traced, out if isinstance(out, tuple | list) else [out])):
        raise TypeError(f"{op.name}: torch cannot trace this call, expected an op of torch.ops.nkern, without out")
    with torch_compat.without_modes():
        return op.run(arrays, options, out)


def traced(op: Schema, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    if not _has_custom_op(op, arrays, out):
        return _between_graphs(op, arrays, options, out)
    for name, x in zip(op.inputs, arrays):
        if op.vjp is None and is_tracked(x):
            if torch.compiler.is_dynamo_compiling():  # Dynamo answers an error by tracing all that the call calls.
                return _between_graphs(op, arrays, options, out)
            raise gradient_lost(f"{op.name}: {name}")
    return getattr(torch.ops.nkern, op.key).default(*arrays, *to_torch(op, options))


@torch.compiler.assume_constant_result
def constant(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which Dynamo runs once and does not read."""
    return function(*args)


def _has_custom_op(op: Schema, arrays: tuple[Any, ...], out: Any) -> bool:
    return op.shapes is not None and out is None and all(x is None or isinstance(x, torch.Tensor) for x in arrays)


@torch.compiler.disable
def _between_graphs(op: Schema, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    return op.run(arrays, options, out)
