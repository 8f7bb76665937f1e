"""Composes the kernel of a task that brings its own formula."""

from collections.abc import Iterable, Iterator

from nkern.ir.formula import Loop, Step
from nkern.ir.task import GridTask, RowTask
from nkern.jit.arguments import Const, Function, function_of
from nkern.jit.composition import Call, Composition

_MEMORY = {"load": "primitives.memory", "store": "primitives.memory", "accumulate": "templates.reductions"}
_REDUCTIONS = {
    "sum": ("primitives.totals.new_total", "kernels.fused.with_term", "templates.reductions.row_sum"),
    "max": ("kernels.fused.no_peaks", "kernels.fused.with_peak", "kernels.fused.row_peak"),
}
"""How each starts, takes a term, and ends."""


def kernel_of(task: GridTask) -> Function | Composition:
    if not task.formula:
        return Function(f"kernels.{task.kernel}")
    if not isinstance(task, RowTask):
        return Composition(("j", *task.operands, *task.scalars), tuple(_calls(task.formula[0].body, "j")))
    parameters = known = ("row", *task.operands, *task.sums, *task.scalars)
    data = [name for name, x in task.inputs.items() if x and not x.parameter]
    calls: list[Call] = []
    for index, loop in enumerate(task.formula):
        known += tuple(step.name for step in loop.before if step.function != "store" and step.name not in known)
        calls += _calls(loop.before, Const(0))
        calls += _walk(loop, index, known, data if index == 1 else []) if loop.body else []
        known += tuple(step.name for step in loop.reductions)
    return Composition(parameters, tuple(calls))


def _walk(loop: Loop, index: int, known: tuple[str, ...], fetched: list[str]) -> Iterator[Call]:
    """While it works from the cache, it starts on the next row of the `fetched` inputs."""
    body = [Call("_", Function("primitives.memory.prefetch"), (name, "j")) for name in fetched]
    body += _calls(loop.body, "j")
    state, ends = tuple(step.name for step in loop.reductions), []
    for place, step in enumerate(loop.reductions):
        start, take, end = map(Function, _REDUCTIONS[step.function])
        yield Call(step.name, start, ("row",))
        body.append(Call(step.name, take, ("row", "j", step.name, *step.args)))
        ends.append(Call(step.name, end, ("row", Const(index), Const(place), step.name)))
    inner = Composition(("j", state, known), tuple(body), state)
    yield Call(state, Function("kernels.fused.walk_row"), ("row", state, known, inner))
    yield from ends


def _calls(steps: Iterable[Step], column: str | Const) -> Iterator[Call]:
    for step in steps:
        if step.function in _MEMORY:
            function = Function(f"{_MEMORY[step.function]}.{step.function}")
            yield Call(step.name, function, (step.operand, column, *step.args))
        else:
            yield Call(step.name, function_of(step), step.args)
