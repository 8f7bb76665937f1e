"""What a trace records of a function, and the shapes that NumPy would give its values."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from nkern.core import strides
from nkern.core.dtypes import BOOL, element_type
from nkern.core.strides import Shape
from nkern.errors import ShapeError
from nkern.ops import checks

REDUCTIONS = ("sum", "mean", "var", "max", "min")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_LOGIC = ("bitwise_and", "bitwise_or", "invert")
_KEEPING_BOOL = ("add", "multiply", "maximum", "minimum", "absolute", "max", "min", *_LOGIC)


class Operation(NamedTuple):
    function: str
    """NumPy's name, or "activation.silu" and the like; or "array", "number" or "constant"."""
    args: tuple[int, ...]
    """Earlier operations."""
    detail: Any
    """An argument's name, a constant's `repr`, or a reduction's axis and `keepdims`."""
    line: str
    """Where the user wrote it, as the end of an error message."""


class Expression(NamedTuple):
    name: str
    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    def arguments(self, kind: str) -> list[str]:
        """The names of its arrays, or of its numbers."""
        return [operation.detail for operation in self.operations if operation.function == kind]


class Kind(NamedTuple):
    shape: Shape
    is_bool: bool


def kinds_of(expression: Expression, arrays: Mapping[str, Any]) -> list[Kind]:
    """Of each operation's value, on arrays of these shapes and dtypes. It refuses what NumPy would."""
    kinds: list[Kind] = []
    for operation in expression.operations:
        if operation.function == "array":
            array = arrays[operation.detail]
            kinds.append(Kind(tuple(array.shape), element_type(array.dtype, operation.detail) == BOOL))
        else:
            args, subject = [kinds[arg] for arg in operation.args], f"{expression.name}: {operation.function}"
            shape = _reduced if operation.function in REDUCTIONS else _broadcast
            kinds.append(Kind(shape(subject, operation, *args), _is_bool(subject, operation, *args)))
    return kinds


def _broadcast(subject: str, operation: Operation, *args: Kind) -> Shape:
    shapes = [arg.shape for arg in args]
    if not all(checks.broadcastable(a, b) for place, a in enumerate(shapes) for b in shapes[:place]):
        listed = " and ".join(map(str, shapes))
        raise ShapeError(f"{subject} has operands of shapes {listed}, expected ones that broadcast{operation.line}")
    return functools.reduce(strides.broadcast, shapes, ())


def _reduced(subject: str, operation: Operation, x: Kind) -> Shape:
    (axis, keepdims), rank = operation.detail, len(x.shape)
    if not rank:
        raise ShapeError(f"{subject} is of shape (), expected 1 or more axes{operation.line}")
    if axis not in (-1, rank - 1) and (axis, rank) != (None, 1):
        raise TypeError(f"{subject} has axis={axis} for shape {x.shape}, expected the last, -1{operation.line}")
    if operation.function in ("max", "min") and x.shape[-1] == 0:
        raise ShapeError(f"{subject} is of shape {x.shape}, expected rows that are not empty{operation.line}")
    return x.shape[:-1] + (1,) * keepdims


def _is_bool(subject: str, operation: Operation, *args: Kind) -> bool:
    function, are_bool = operation.function, all(arg.is_bool for arg in args)
    if function in _LOGIC and not are_bool:
        raise TypeError(f"{subject} has numbers, expected bool operands such as (x > 0){operation.line}")
    if function in ("subtract", "negative") and are_bool:
        raise TypeError(f"{subject} has only bool operands, expected numbers; ~ inverts a mask{operation.line}")
    if function == "constant":
        return operation.detail in ("True", "False")
    if function == "where":
        return args[1].is_bool and args[2].is_bool
    return function in COMPARISONS or (function in _KEEPING_BOOL and are_bool)
