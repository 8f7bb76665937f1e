"""Composes the kernel of a task that brings its own formula. A row stays in registers, so no step is repeated."""

from collections.abc import Iterator

from nkern.ir.formula import Step
from nkern.ir.task import GridTask, RowTask
from nkern.jit.arguments import Const, Function, function_of
from nkern.jit.composition import Call, Composition


def kernel_of(task: GridTask) -> Function | Composition:
    if not task.formula:
        return Function(f"kernels.{task.kernel}")
    if not isinstance(task, RowTask):
        return Composition((*task.operands, *task.scalars), tuple(map(_call, task.formula[0].body)))
    steps = [step for loop in task.formula for step in loop.before + loop.body]
    # Data is loaded first, to be in flight together. Weights come from the cache, and can wait.
    calls = [_call(step) for step in steps if (x := task.inputs.get(step.operand)) and not x.parameter]
    for index, loop in enumerate(task.formula):
        calls += [*map(_call, loop.before + loop.body), *_reductions(index, loop.reductions)]
    totals = {step.operand: step.name for step in steps if step.function == "accumulate"}
    parameters = ("row", *task.operands, *task.sums, *task.scalars)
    return Composition(parameters, tuple(dict.fromkeys(calls)), tuple(totals[name] for name in task.sums))


def _call(step: Step) -> Call:
    if step.function == "accumulate":
        return Call(step.name, Function("templates.rows.accumulated"), ("row", step.operand, *step.args))
    if step.operand and step.varies:
        return Call(step.name, Function(f"primitives.memory.{step.function}"), (step.operand, *step.args))
    if step.operand:
        once = "kernels.fused.load_for_row" if step.function == "load" else "templates.rows.store_once"
        return Call(step.name, Function(once), ("row", step.operand, *step.args))
    return Call(step.name, function_of(step), step.args)


def _reductions(index: int, steps: tuple[Step, ...]) -> Iterator[Call]:
    names = tuple(step.name for step in steps)
    if steps and steps[0].function == "max":
        yield Call(names[0], Function("kernels.fused.row_peak"), ("row", Const(index), *steps[0].args))
    elif steps:
        yield from (Call(step.name, Function("kernels.fused.terms_of"), ("row", *step.args)) for step in steps)
        yield Call(names, Function("primitives.reductions.row_sums"), ("row", Const(index), names))
