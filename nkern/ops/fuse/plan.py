"""The op of a traced function, and that of its gradient."""

import functools
import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from nkern.core.dtypes import BOOL, FLOAT32, FLOATS, HELD, DType, arithmetic, element_type
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.schema import FUSED, Gradients, Number, ShapeDtype, Wanted
from nkern.ops import checks
from nkern.ops.fuse import graph
from nkern.ops.fuse.expression import Expression, kinds_of
from nkern.ops.fuse.gradient import gradients
from nkern.ops.fuse.graph import Node
from nkern.ops.fuse.schedule import Schedule


@functools.lru_cache(1024)
def ops_of(expression: Expression) -> tuple[Op, Op]:
    """Equal expressions share their ops, and so their programs: a function may be unpickled for each task.

    The gradient's op takes the arrays and then the results' gradients; and the numbers and then a "1" for each array
    whose gradient is wanted.
    """
    arrays, grads = expression.arguments("array"), _gradient_names(expression)
    numbers = dict.fromkeys(expression.arguments("number"), Number)
    # Exported programs hold this, so it leaves out where the function was written.
    work = repr(([operation._replace(line="") for operation in expression.operations], expression.results))
    declare = partial(Op, family=FUSED, variant=hashlib.sha256(work.encode()).hexdigest()[:16])
    bwd = declare(
        f"{expression.name}_bwd",
        partial(_plan_bwd, expression),
        " ".join([*arrays, *(f"{name}?" for name in grads)]),
        numbers | {"_wanted": str},
        results=len(arrays),
        shapes=partial(_gradient_shapes, arrays),
    )

    def vjp(wanted: Wanted, *given: Any) -> Gradients:
        tensors, options = given[: len(bwd.inputs)], given[len(bwd.inputs) :]
        flags = "".join("1" if primal else "0" for primal in wanted)
        found = bwd.run(tensors[len(grads) :] + tensors[: len(grads)], (*options, flags), None)
        return found if bwd.results > 1 else (found,)

    names, planner, shapes = " ".join(arrays), partial(_plan, expression), partial(_shapes, expression)
    op = declare(expression.name, planner, names, numbers, results=len(grads), shapes=shapes, vjp=vjp, saves=names)
    return op, bwd


def _gradient_names(expression: Expression) -> list[str]:
    taken, count = expression.arguments("array") + expression.arguments("number"), len(expression.results)
    stem = "grad"
    while any(name.startswith(stem) for name in taken):
        stem += "_of_result"
    return [stem] if count == 1 else [f"{stem}_{place}" for place in range(count)]


def _plan(expression: Expression, plan: Plan, /, *numbers: Any, **arrays: Operand) -> None:
    dtype, kinds = _checked_dtype(plan, arrays), kinds_of(expression, arrays)
    nodes = graph.build(expression, kinds, dict(zip(expression.arguments("number"), numbers)))
    results = [Node("broadcast", (nodes[place],), nodes[place].shape) for place in expression.results]
    schedule, memory = Schedule(results, plan.device.most_operands), _memory_of(nodes, arrays)
    for node, (shape, is_bool) in zip(results, (kinds[place] for place in expression.results)):
        allowed = (BOOL,) if is_bool else checks.compatible_dtypes(dtype)
        y = plan.result(shape, BOOL if is_bool else dtype, allowed, in_place=schedule.works_in_place(node))
        memory[node] = _beside(node, y)
    schedule.run(plan, memory, arithmetic(dtype))


def _plan_bwd(expression: Expression, plan: Plan, /, *options: Any, **given: Any) -> None:
    arrays = {name: given[name] for name in expression.arguments("array")}
    dtype, kinds = _checked_dtype(plan, arrays), kinds_of(expression, arrays)
    nodes = graph.build(expression, kinds, dict(zip(expression.arguments("number"), options)))
    memory, seeds = _memory_of(nodes, arrays), []
    primals = list(memory)
    for name, place in zip(_gradient_names(expression), expression.results):
        if (grad := given[name]) and not kinds[place].is_bool:
            checks.has_dtype(plan, grad, checks.compatible_dtypes(dtype), f" because the result is {dtype}")
            checks.has_shape(plan, grad, kinds[place].shape, "like the result")
            seeds.append((nodes[place], seed := Node("array", (), nodes[place].shape, name)))
            memory[seed] = _beside(seed, grad)
    wanted = [x for x, flag in zip(primals, options[-1]) if flag == "1" and memory[x].dtype in FLOATS]
    results = dict(zip(wanted, gradients(seeds, wanted)))
    schedule = Schedule(list(results.values()), plan.device.most_operands)
    for x in primals:
        if x in results:
            memory[results[x]] = checks.result_like(plan, memory[x], in_place=schedule.works_in_place(results[x]))
        else:
            plan.no_result(f"{x.value} has no gradient")
    schedule.run(plan, memory, arithmetic(dtype))


def _checked_dtype(plan: Plan, arrays: Mapping[str, Operand]) -> DType:
    """That of the results."""
    for x in arrays.values():
        checks.has_dtype(plan, x, HELD)
    floats = [x for x in arrays.values() if x.dtype in FLOATS]
    if floats:
        checks.floats(plan, *floats)
    plan.arithmetic = arithmetic(dtype := _first_float(arrays))
    return dtype


def _first_float(arrays: Mapping[str, Any]) -> DType:
    dtypes = (element_type(x.dtype, name) for name, x in arrays.items())
    return next((dtype for dtype in dtypes if dtype in FLOATS), FLOAT32)


def _memory_of(nodes: list[Node], arrays: Mapping[str, Operand]) -> dict[Node, Operand]:
    return {node: arrays[node.value] for node in nodes if node.function == "array"}


def _beside(node: Node, operand: Operand) -> Operand:
    """With the axis that `node` has kept from a reduction, if it has."""
    return operand.unsqueezed() if len(node.shape) > len(operand.shape) else operand


def _shapes(expression: Expression, /, **given: Any) -> Any:
    arrays = {name: given[name] for name in expression.arguments("array")}
    kinds, dtype = kinds_of(expression, arrays), _first_float(arrays)
    found = tuple(ShapeDtype(kinds[i].shape, BOOL if kinds[i].is_bool else dtype) for i in expression.results)
    return found if len(found) > 1 else found[0]


def _gradient_shapes(arrays: list[str], /, _wanted: str, **given: Any) -> Any:
    def shape(name: str, flag: str) -> ShapeDtype | None:
        x = given[name]
        return ShapeDtype(x.shape, x.dtype) if flag == "1" and element_type(x.dtype, name) in FLOATS else None

    found = tuple(map(shape, arrays, _wanted))
    return found if len(found) > 1 else found[0]
