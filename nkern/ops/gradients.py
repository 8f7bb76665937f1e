"""What the ops' vector-Jacobian products share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.core.dtypes import FLOAT32, DType, DTypeLike, element_type
from nkern.core.strides import Shape
from nkern.dispatch.op import Op
from nkern.ir.schema import Gradients, ShapeDtype, Wanted, like
from nkern.ops import movement, reduction


def with_bwd(
    name: str,
    planners: tuple[Callable[..., None], Callable[..., None]],
    arrays: str,
    options: dict[str, Any],
    *,
    family: str,
    has_out_dtype: bool = False,
    variant: str = "",
) -> tuple[Op, Op]:
    """An op, and a `_bwd` that takes the gradient and then the same arguments, and gives a gradient for each array."""
    names, declare = arrays.replace("?", "").split(), partial(Op, family=family, variant=variant)
    bwd = declare(f"{name}_bwd", planners[1], f"grad {arrays}", options, results=len(names), shapes=like(*names))

    def vjp(wanted: Wanted, *given: Any) -> Gradients:
        found = bwd.run(given[: 1 + len(names)], given[1 + len(names) :][: len(options)], None)
        return found if bwd.results > 1 else (found,)

    every = options | {"out_dtype": DType} if has_out_dtype else options
    return declare(name, planners[0], arrays, every, shapes=like(names[0]), vjp=vjp, saves=" ".join(names)), bwd


def summed_to(primal: ShapeDtype, grad: AnyArray) -> AnyArray:
    """The gradient of an operand that was broadcast to `grad`'s shape."""
    padded = (None,) * (grad.ndim - len(primal.shape)) + tuple(primal.shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size is None or (size == 1 and grad.shape[axis] != 1))
    return reduction.sum(grad, axes, out_dtype=primal.dtype).reshape(primal.shape) if axes else grad


def unrounded(primal: ShapeDtype, shape: Shape) -> DTypeLike:
    """The dtype for terms of this shape, which must not be rounded to 16 bits if they have yet to be summed."""
    return primal.dtype if math.prod(shape) == math.prod(primal.shape) else widened(primal.dtype)


def widened(dtype: DTypeLike) -> DTypeLike:
    return FLOAT32 if dtype.itemsize < FLOAT32.itemsize else dtype


def cast(x: AnyArray, dtype: DTypeLike) -> AnyArray:
    is_same = x.dtype is dtype or element_type(x.dtype, "x") == element_type(dtype, "dtype")
    return x if is_same else movement.copy(x, dtype=dtype)


def as_matrix(x: AnyArray) -> AnyArray:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
