"""What an op does on JAX's tracers: a `custom_vjp`, round a callback that runs it on XLA's buffers and stream."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from jax.tree_util import Partial

from nkern.arrays import adapters
from nkern.arrays.layout import Layout
from nkern.core import hooks, registry, strides
from nkern.core.dtypes import FLOATS, arithmetic, element_type
from nkern.errors import DeviceError
from nkern.interop.jax.buffers import lent
from nkern.ir.schema import FUSED, Schema, ShapeDtype

Arrays = tuple[Any, ...]


def traced(op: Schema, given: Arrays, options: tuple[Any, ...], out: Any, check: Callable[..., None]) -> Any:
    """`check(layouts, options)` raises what a call would, which XLA could only report as an error of its own."""
    if out is not None or op.updated:
        written = "out" if out is not None else op.inputs[op.updated[0]]
        raise TypeError(f"{op.name}: {written} would be written, expected no write while JAX traces the call")
    if op.shapes is None:
        raise TypeError(f"{op.name}: JAX cannot trace this op, expected arrays with memory; call it outside jax.jit")
    arrays = _as_jax(op, given)
    with contextlib.suppress(DeviceError):  # The program may yet run on another device than the default.
        device = registry.resolve("cuda" if jax.default_backend() == "gpu" else "cpu")
        check([None if x is None else Layout.packed(device, x.dtype, x.shape) for x in arrays], options)
    call = jax.custom_vjp(partial(_call, op, options))
    call.defvjp(partial(_forward, op, options), lambda backward, grads: backward(grads), symbolic_zeros=True)
    return _in_first_arrays_dtype(call(arrays), given) if op.family == FUSED else call(arrays)


def _in_first_arrays_dtype(results: Any, given: Arrays) -> Any:
    """A number that `jit` has made an array is still not the first array."""
    floats = [x for x in given if x is not None and x.dtype in FLOATS]
    dtype = next((x.dtype for x in floats if not _is_number(x)), None)
    return jax.tree.map(lambda y: y.astype(dtype) if dtype is not None and y.dtype in FLOATS else y, results)


def _as_jax(op: Schema, given: Arrays) -> Arrays:
    """Other libraries' arrays become constants. A number that `jit` has made an array takes the op's precision."""

    def converted(name: str, x: Any) -> Any:
        if x is None or isinstance(x, jax.Array):
            return x
        array = adapters.share(x, f"{op.name}: {name}")
        if array.device == "webgpu":
            raise DeviceError(f"{op.name}: {name} is on webgpu, expected a device of JAX's; move it with nkern.asarray")
        if array.device == "cpu":
            return jnp.asarray(np.asarray(array))
        return jax.dlpack.from_dlpack(array if strides.is_packed(array._layout) else array.copy())

    arrays = list(map(converted, op.inputs, given))
    chosen = [x.dtype for x in arrays if x is not None and x.dtype in FLOATS and not x.weak_type]
    return tuple(x.astype(arithmetic(chosen[0])) if chosen and _is_number(x) else x for x in arrays)


def _is_number(x: Any) -> bool:
    return getattr(x, "weak_type", False) and not x.shape and x.dtype in FLOATS


def _call(op: Schema, options: tuple[Any, ...], arrays: Arrays) -> Any:
    def run(context: Any, outs: Arrays, *buffers: Any) -> None:
        given = lent(context, (*buffers, *outs))
        with hooks.suspended():
            op.run(tuple(given[: len(buffers)]), options, given[-1] if op.results == 1 else given[len(buffers) :])

    assert op.shapes
    found = op.shapes(**dict(zip([*op.inputs, *op.options], (*arrays, *options))))
    shapes = tuple(
        each and jax.ShapeDtypeStruct(each.shape, element_type(each.dtype, op.name)) for each in _as_tuple(op, found)
    )
    results = buffer_callback(run, shapes, vmap_method="sequential")(*arrays)
    return results[0] if op.results == 1 else results


def _forward(op: Schema, options: tuple[Any, ...], primals: Arrays) -> tuple[Any, Any]:
    if op.vjp is None:
        raise TypeError(f"{op.name}: nkern has no gradient for this op, expected jax.lax.stop_gradient on its arrays")
    arrays = tuple(x and x.value for x in primals)
    wanted = [ShapeDtype(x.value.shape, x.value.dtype) if x and x.perturbed else None for x in primals]
    results = op.run(arrays, options, None)
    every = (*arrays, *_as_tuple(op, results))
    return results, Partial(partial(_backward, op, options, wanted), [every[arg] for arg in op.saved])


def _backward(op: Schema, options: tuple[Any, ...], wanted: list[Any], saved: Sequence[Any], grads: Any) -> Any:
    def given(place: int, grad: Any) -> Any:
        """A result that was not used has no gradient, but the first is the one that most rules start from."""
        if grad is None or grad.dtype not in FLOATS:
            return None
        return grad if not isinstance(grad, SymbolicZero) else None if place else jnp.zeros(grad.shape, grad.dtype)

    assert op.vjp
    found = op.vjp(wanted, *(given(*each) for each in enumerate(_as_tuple(op, grads))), *saved, *options)
    for name, primal, d in zip(op.inputs, wanted, found):
        if primal and d is None and primal.dtype in FLOATS:
            raise TypeError(f"{op.name}: {name} has no gradient, expected jax.lax.stop_gradient on it")
    return (tuple(d.astype(primal.dtype) if primal and d is not None else None for primal, d in zip(wanted, found)),)


def _as_tuple(op: Schema, results: Any) -> Arrays:
    return (results,) if op.results == 1 else tuple(results)
