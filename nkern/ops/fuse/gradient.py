"""The graph of a gradient, derived from the function's own in reverse mode.

A node's gradient is summed along the row as soon as the node was broadcast along it. Sums over the other axes wait
until an array is reached, so that everything before them stays in one kernel. A gradient of width 1 for a wider node
is the same in each column.
"""

import math
from collections.abc import Callable
from typing import Any

from nkern.core.strides import Shape
from nkern.ops.fuse.graph import VIEWS, Node, apply, equal, number, ordered, reduced, squeezed, where

_SELECTING = ("where", "maximum", "minimum", "max", "activation.relu", "activation.squared_relu")
_LINEAR = ("add", "subtract", "negative", "sum", *VIEWS)


def _share_of_greater(g: Node, a: Node, b: Node) -> Node:
    return where(a < b, 0, where(equal(a, b), 0.5 * g, g))


def _share_of_peak(g: Node, y: Node, x: Node) -> Node:
    return where(equal(x, y), g / reduced("sum", equal(x, y)), 0)


def _shares_of_power(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    """Each is flat where the other is 0, though its formula may be NaN there."""
    d_base, d_exponent = g * exponent * apply("power", base, exponent - 1), g * y * apply("log", base)
    return where(exponent, d_base, 0), where(base, d_exponent, 0)


_RULES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "power": _shares_of_power,
    "negative": lambda g, y, x: (-g,),
    "absolute": lambda g, y, x: (g * apply("sign", x),),
    "sqrt": lambda g, y, x: (0.5 * g / y,),
    "exp": lambda g, y, x: (g * y,),
    "exp_of_negative": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * apply("exp", x),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-g * apply("sin", x),),
    "maximum": lambda g, y, a, b: (_share_of_greater(g, a, b), _share_of_greater(g, b, a)),
    "minimum": lambda g, y, a, b: (_share_of_greater(g, b, a), _share_of_greater(g, a, b)),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "corrected": lambda g, y, value, formula: (None, g),
    "sum": lambda g, y, x: (g,),
    "max": lambda g, y, x: (_share_of_peak(g, y, x),),
    "squeeze": lambda g, y, x: (Node("unsqueeze", (g,), (*g.shape[:-1], y.width, 1)),),
    "unsqueeze": lambda g, y, x: (squeezed(g),),
}
"""From the gradient of a result `y` to those of its arguments. A function without a rule is flat."""


def gradients(seeds: list[tuple[Node, Node]], arrays: list[Node]) -> list[Node]:
    """Those of `arrays`, given some results, each with its own gradient."""
    found: dict[Node, Node] = {}
    selected: set[Node] = set()

    def add(node: Node, g: Node) -> None:
        old = found.get(node)
        if old and old.shape[:-1] != g.shape[:-1]:
            old, g = _summed_to(node.shape, old), _summed_to(node.shape, g)
        found[node] = old + g if old else g

    for result, g in seeds:
        add(result, g)
    results = [result for result, _ in seeds]
    for node in reversed(ordered(results)):
        if node not in found or (node.function == "max" and _cancels(node, results)):
            continue
        for arg, share in zip(node.args, _shares(node, found[node])):
            if share is None or arg.function == "number":
                continue
            if node in selected and node.function not in _LINEAR:
                share = where(found[node], share, 0)  # A branch that was not taken may be NaN, and must add nothing.
            if node in selected or node.function in _SELECTING:
                selected.add(arg)
            width = share.width if node.function in VIEWS else node.width
            if arg.width == 1 and width != 1:
                share = share * width if share.width == 1 else reduced("sum", share)
            add(arg, share)
    return [_summed_to(x.shape, found.get(x) or number(0.0, x.shape)) for x in arrays]


def _shares(node: Node, g: Node) -> tuple[Node | None, ...]:
    if node.function.startswith("activation."):
        return (apply(f"{node.function}_grad", *node.args, g),)
    return _RULES[node.function](g, node, *node.args) if node.function in _RULES else ()


def _summed_to(shape: Shape, g: Node) -> Node:
    """A new node of `shape`, which sums `g` over the leading axes that were broadcast."""
    if g.shape[:-1] == shape[:-1]:
        return Node("broadcast", (g,), shape)
    if math.prod(shape[:-1]) == 1 and math.prod(shape) != 1:
        return Node("accumulate", (g,), shape)
    return Node("sum_axes", (Node("broadcast", (g,), (*g.shape[:-1], shape[-1] if shape else 1)),), shape)


def _cancels(peak: Node, results: list[Node]) -> bool:
    """Whether the results would be the same with any other number for `peak`, as a softmax's are.

    That spares its gradient a pass. If `peak` rises by d, each node must rise by `shift * d`, or grow by a factor of
    `exp(growth * d)`, and each result do neither.
    """
    moves = {peak: (1, 0)}
    for node in ordered(results):
        if node is peak or not any(arg in moves for arg in node.args):
            continue
        step: list[Any] = [node.function, *(moves.get(arg, (0, 0)) for arg in node.args)]
        match step:
            case "add" | "subtract", (a, growth), (b, other) if growth == other:
                move = a + b if node.function == "add" else a - b, growth
            case "multiply" | "divide", (0, a), (0, b):
                move = 0, a + b if node.function == "multiply" else a - b
            case "negative", (shift, growth):
                move = -shift, growth
            case "exp" | "exp_of_negative", (shift, 0):
                move = 0, shift
            case "log", (0, growth):
                move = growth, 0
            case "sum", (0, growth):
                move = 0, growth
            case _:
                return False
        if any(move):
            moves[node] = move
    return not any(result in moves for result in results)
