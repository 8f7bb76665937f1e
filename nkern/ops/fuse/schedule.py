"""Cuts a graph into kernels, usually one, and turns each into a map or a row task."""

import math
from dataclasses import dataclass, replace
from typing import Any

from nkern.core.dtypes import DType
from nkern.core.strides import Shape
from nkern.core.symbolic import Symbol
from nkern.ir.formula import REDUCTIONS, Step, in_loops
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_rows
from nkern.ir.task import MapTask, RowTask
from nkern.ops.fuse.graph import VIEWS, Node, ordered
from nkern.ops.reduction import sum_axes

_IN_MEMORY = ("array", "accumulate", "sum_axes", *VIEWS)
"""A kernel that needs one of these reads it."""


@dataclass
class Kernel:
    shape: Shape
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    """Both are among its nodes."""


class Schedule:
    """The kernels, views and sums that put `results` in memory, in order."""

    def __init__(self, results: list[Node], most_operands: int) -> None:
        self.work: list[Kernel | Node] = []
        self._done: set[Node] = set()
        self._most_operands = most_operands
        self._provide(results)

    def works_in_place(self, result: Node) -> bool:
        """Whether each of its elements is written only after every read of the inputs' same element."""
        last = self.work[-1]
        return isinstance(last, Kernel) and result in last.outputs and result.width == last.shape[-1]

    def run(self, plan: Plan, memory: dict[Node, Operand], real: DType) -> None:
        """`memory` has the arrays and the results. All else is scratch of dtype `real`."""

        def place(node: Node) -> Operand:
            return memory.get(node) or memory.setdefault(node, plan.scratch(node.shape, real))

        for each in self.work:
            if isinstance(each, Kernel):
                _launch(plan, each, {node: place(node).stored() for node in each.inputs + each.outputs})
            elif each.function == "sum_axes":
                _sum_to(plan, memory[each.args[0]], place(each))
            else:
                x = memory[each.args[0]]
                memory[each] = x.view(x.shape[:-1], x.strides[:-1]) if each.function == "squeeze" else x.unsqueezed()

    def _provide(self, nodes: list[Node]) -> None:
        groups: list[tuple[Shape, list[Node]]] = []
        for node in nodes:
            if node in self._done or node.function == "array":
                continue
            if node.function in ("sum_axes", *VIEWS):
                self._provide([*node.args])
                self.work.append(node)
                self._done.add(node)
            elif group := next((group for shape, group in groups if shape == self._domain(node)), None):
                group.append(node)
            else:
                groups.append((self._domain(node), [node]))
        for shape, group in groups:
            self._add(shape, group)

    def _domain(self, output: Node) -> Shape:
        """The shape that its kernel runs over."""
        rows = (output.args[0] if output.function == "accumulate" else output).shape[:-1]
        if output.width != 1:
            return (*rows, output.width)
        reductions = [node for node in ordered([output], self._is_in_memory) if _reduces(node, rows)]
        return (*rows, reductions[-1].args[0].width if reductions else 1)

    def _is_in_memory(self, node: Node) -> bool:
        return node in self._done or node.function in _IN_MEMORY

    def _add(self, shape: Shape, outputs: list[Node]) -> None:
        def is_read(node: Node) -> bool:
            is_apart = node.function in REDUCTIONS and not (_reduces(node, shape[:-1]) and _spans(node, shape))
            return node not in outputs and (is_apart or self._is_in_memory(node))

        nodes = ordered(outputs, is_read)
        inputs = list(filter(is_read, nodes))
        if len(inputs) + len(outputs) <= self._most_operands:
            for node in inputs:
                self._provide([node])
            self.work.append(Kernel(shape, nodes, inputs, outputs))
            self._done.update(outputs)
        elif len(outputs) > 1:
            self._add(shape, outputs[: len(outputs) // 2])
            self._add(shape, outputs[len(outputs) // 2 :])
        else:
            self._provide([self._largest_part(nodes, inputs)])
            self._add(shape, outputs)

    def _largest_part(self, nodes: list[Node], inputs: list[Node]) -> Node:
        """The node with the most inputs that one kernel can still bind."""
        reads: dict[Node, set[Node]] = {}
        for node in nodes:
            reads[node] = {node} if node in inputs else set().union(*(reads[arg] for arg in node.args))
        fitting = (node for node in reversed(nodes) if len(reads[node]) < self._most_operands)
        return max(fitting, key=lambda node: len(reads[node]))


def _reduces(node: Node, rows: Shape) -> bool:
    """Whether it is a reduction that differs for each of these rows. One that many share is worked out apart."""
    return node.function in REDUCTIONS and math.prod(node.shape) == math.prod(rows)


def _spans(reduction: Node, shape: Shape) -> bool:
    return reduction.args[0].width == shape[-1]


def _sum_to(plan: Plan, x: Operand, y: Operand) -> None:
    padded = y.broadcast((1,) * (len(x.shape) - len(y.shape)) + y.shape)
    sum_axes(plan, x, [axis for axis, size in enumerate(padded.shape) if size == 1], padded)


def _launch(plan: Plan, kernel: Kernel, memory: dict[Node, Operand]) -> None:
    shape, written = kernel.shape, [node for node in kernel.outputs if node.function != "accumulate"]
    by_rows = any(node.function in (*REDUCTIONS, "accumulate") for node in kernel.nodes if node not in kernel.inputs)
    weights = [node for node in kernel.inputs if by_rows and _is_weight(node, shape)]
    data = [node for node in kernel.inputs if node.width != 1 and node not in weights]
    names = {node: f"x{i}" for i, node in enumerate(dict.fromkeys(data + kernel.inputs))}
    inputs: Operands = {name: replace(memory[node], parameter=node in weights) for node, name in names.items()}
    outputs: Operands = {f"y{i}": memory[node] for i, node in enumerate(kernel.outputs) if node in written}
    sums = {f"y{i}": _as_row(memory[node]) for i, node in enumerate(kernel.outputs) if node not in written}
    steps, scalars = _steps(kernel, names, by_rows)
    formula = in_loops(steps)
    task: Any = {"inputs": inputs, "outputs": outputs, "scalars": scalars, "formula": formula}
    if by_rows:
        task |= {"passes": len(formula) - 1, "live_tiles": max(len(data), 1), "sums": sums}
        run_rows(plan, RowTask("fused.rows", shape, **task))
    else:
        plan.map(MapTask("fused.elements", shape, **task))


def _is_weight(node: Node, shape: Shape) -> bool:
    is_shared = len(node.shape) < len(shape) or node.shape != shape
    return node.width != 1 and is_shared and math.prod(node.shape[:-1]) == 1


def _as_row(y: Operand) -> Operand:
    return y.view(y.shape[-1:], y.strides[-1:])


def _steps(kernel: Kernel, inputs: dict[Node, str], by_rows: bool) -> tuple[list[Step], dict[str, Any]]:
    """Its steps, each only once, and its scalars."""
    names, scalars = {node: f"v{i}" for i, node in enumerate(inputs)}, dict[str, Any]()
    steps = [Step(names[node], "load", (), not by_rows or node.width != 1, name) for node, name in inputs.items()]
    seen: dict[Any, str] = {}
    for node in kernel.nodes:
        if node in inputs:
            continue
        if node.function == "number":
            key = node.value.node if isinstance(node.value, Symbol) else node.value.hex()
            names[node] = seen.setdefault(key, f"n{len(scalars)}")
            scalars[names[node]] = node.value
        elif node.function in ("broadcast", "corrected", "accumulate"):
            names[node] = names[node.args[0]]
        else:
            key = node.function, tuple(names[arg] for arg in node.args)
            if key not in seen:
                seen[key] = f"v{len(steps)}"
                steps.append(Step(seen[key], *key, not by_rows or node.width != 1))
            names[node] = seen[key]
    for place, node in enumerate(kernel.outputs):
        function = "accumulate" if node.function == "accumulate" else "store"
        steps.append(Step(f"v{len(steps)}", function, (names[node],), not by_rows or node.width != 1, f"y{place}"))
    return steps, scalars
