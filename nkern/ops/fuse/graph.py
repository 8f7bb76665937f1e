"""An expression on arrays of known shapes, as a graph of the few functions that kernels have.

Every value is a float, and truth is 1 or 0. Whatever depends on numbers alone is worked out on the host, in float64.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nkern.core import strides, symbolic
from nkern.core.scalars import as_float
from nkern.core.strides import Shape
from nkern.ir import formula
from nkern.ops.fuse.expression import REDUCTIONS, Expression, Kind

VIEWS = ("squeeze", "unsqueeze")
"""They take away or add a last axis of one, which only an array in memory can do."""

_MOST_FACTORS = 8  # A constant power up to this is a product.
_NEVER_RAISING: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}


def _operator(function: str) -> tuple[Callable[..., "Node"], Callable[..., "Node"]]:
    return lambda a, b: apply(function, a, b), lambda b, a: apply(function, a, b)


@dataclass(frozen=True, eq=False)
class Node:
    function: str
    """A Step's; or "array", "number", "broadcast", "sum_axes" or one of VIEWS. A reduction keeps its axis.

    A "corrected" node has the value of its first argument, and the gradient of its second.
    """
    args: tuple["Node", ...]
    shape: Shape
    value: Any = None
    """An array's name, or a number, which may be symbolic."""
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("less_equal")

    def __neg__(self) -> "Node":
        return apply("negative", self)


def number(value: Any, shape: Shape = ()) -> Node:
    return Node("number", (), shape, as_float(value))


def apply(function: str, *given: Node | float) -> Node:
    args = tuple(arg if isinstance(arg, Node) else number(arg) for arg in given)
    shape = functools.reduce(strides.broadcast, (arg.shape for arg in args))
    if hasattr(np, function) and all(arg.function == "number" for arg in args):
        on_host = _NEVER_RAISING.get(function) or functools.partial(_with_numpy, getattr(np, function))
        return number(symbolic.apply(on_host, *(arg.value for arg in args)), shape)
    return Node(function, args, shape)


where, equal = functools.partial(apply, "where"), functools.partial(apply, "equal")


def reduced(function: str, x: Node) -> Node:
    shape = (*x.shape[:-1], 1)
    return x if x.width == 1 else number(0.0, shape) if x.width == 0 else Node(function, (x,), shape)


def squeezed(x: Node) -> Node:
    return Node("squeeze", (x,), x.shape[:-1])


def unsqueezed(x: Node) -> Node:
    return x if x.function == "number" and not x.shape else Node("unsqueeze", (x,), (*x.shape, 1))


def ordered(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and all that they need, each after its arguments."""
    found, fresh = set(), set(roots)
    while fresh:
        found |= fresh
        fresh = {arg for node in fresh if not is_leaf(node) for arg in node.args} - found
    return sorted(found, key=lambda node: node.serial)


def build(expression: Expression, kinds: list[Kind], numbers: Mapping[str, Any]) -> list[Node]:
    """A node for each operation.

    Where a reduction drops its axis, the nodes that follow keep one of length 1, and so can stay in the row's kernel.
    """
    nodes: list[Node] = []
    for (function, places, detail, _), kind in zip(expression.operations, kinds):
        args, kept = [nodes[i] for i in places], [len(nodes[i].shape) > len(kinds[i].shape) for i in places]
        if function == "array":
            node = Node("array", (), kind.shape, detail)
        elif function in ("number", "constant"):
            node = number(numbers[detail] if function == "number" else detail == "True" if kind.is_bool else detail)
        elif function in REDUCTIONS:
            node = _REDUCTIONS[function](squeezed(args[0]) if kept[0] else args[0])
        else:
            args = [unsqueezed(arg) if any(kept) and not has_axis else arg for arg, has_axis in zip(args, kept)]
            if function == "power" and expression.operations[places[1]].function == "constant":
                node = _constant_power(args[0], args[1].value)
            else:
                function = "maximum" if function == "add" and kind.is_bool else function
                node = _REWRITTEN.get(function, functools.partial(apply, function))(*args)
        nodes.append(node)
    return nodes


def _with_numpy(function: Callable[..., Any], *numbers: float) -> float:
    with np.errstate(all="ignore"):
        return float(function(*numbers))


def _mean(x: Node) -> Node:
    return reduced("sum", x) / x.width


def _square(x: Node) -> Node:
    return x * x


def _variance(x: Node) -> Node:
    """A large mean is off by its rounding, which the second pass measures."""
    centred = x - _mean(x)
    return apply("maximum", _mean(_square(centred)) - _square(_mean(centred)), 0)


def _divide(a: Node, b: Node) -> Node:
    """A row is divided by its own sum once. The gradient's sum then has no need to wait for that one.

    Divided by its own extreme, that element must be exactly 1, which a GPU's division does not promise.
    """
    nearest = {node.function for node in ordered([b], lambda node: node.function in formula.REDUCTIONS)}
    if "max" in nearest:
        quotient = a / b
        exact = where(equal(apply("absolute", a), apply("absolute", b)), apply("sign", quotient), quotient)
        return Node("corrected", (exact, quotient), quotient.shape)
    return a * (1 / b) if "sum" in nearest and b.width == 1 and a.width != 1 else a / b


def _exp(x: Node) -> Node:
    """A row less its own maximum can't overflow, which spares a softmax the checks."""
    is_negative = x.function == "subtract" and x.args[1].function == "max" and x.args[1].args == x.args[:1]
    return apply("exp_of_negative" if is_negative else "exp", x)


def _constant_power(x: Node, exponent: float) -> Node:
    if exponent == 0.5:
        return apply("sqrt", x)
    if exponent == -0.5:  # Unlike a root, a power takes -inf for inf, and -0 for 0.
        return 1 / apply("sqrt", where(equal(x, -math.inf), math.inf, x + 0.0))
    if not (exponent.is_integer() and 0 < abs(exponent) <= _MOST_FACTORS):
        return apply("power", x, exponent)
    return functools.reduce(operator.mul, [x if exponent > 0 else 1 / x] * int(abs(exponent)))


_REDUCTIONS: dict[str, Callable[[Node], Node]] = {
    "sum": functools.partial(reduced, "sum"),
    "max": functools.partial(reduced, "max"),
    "min": lambda x: -reduced("max", -x),
    "mean": _mean,
    "var": _variance,
}
_REWRITTEN: dict[str, Callable[..., Node]] = {
    "positive": lambda x: x,
    "square": _square,
    "divide": _divide,
    "exp": _exp,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "not_equal": lambda a, b: 1 - equal(a, b),
    "bitwise_and": operator.mul,
    "bitwise_or": lambda a, b: where(a, a, b),
    "invert": lambda x: 1 - x,
    "tanh": lambda x: apply("tanh" if x.function == "number" else "activation.tanh", x),
    "activation.leaky_relu": lambda x, slope: where(x < 0, where(slope, x, 0) * slope, x),
    "activation.elu": lambda x, alpha: where(x > 0, x, alpha * apply("expm1", x)),
}
