"""Plans the work that reduces: along rows, which may take several launches or copies, and down columns."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

from nkern.core import strides, symbolic
from nkern.core.dtypes import UINT8, arithmetic
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.task import PASS_BYTES, MapTask, ReduceTask, RowTask

_ADDING = "movement.column_sums"
_REACH = 32 << 20  # Bytes that the rows of one reduction may span, well inside any WebGPU binding.


def run_rows(plan: Plan, task: RowTask) -> None:
    """Run a kernel on every row. Inputs broadcast, and `task.sums` are where the finished sums go.

    A target's `launch.rows` has, beside `prepare`, which returns how many partials it writes to each sum, or None if
    it writes the finished sums:

    prefers_copy(task, operand)  whether it goes faster by way of a contiguous copy of this operand
    splits(plan, task)           how many pieces rows are cut into, if they take a launch for each pass; otherwise 1
    """
    columns = task.period * task.width
    partials = {name: total and plan.scratch((0, columns), task.arithmetic) for name, total in task.sums.items()}
    count = _run_passes(plan, replace(task, sums=partials, finished=task.sums)) if math.prod(task.shape) else 0
    maps = []
    for name, total in task.sums.items():
        if total and total.size and (partial := partials[name]):
            plan.allocations[partial.arg] = partial = replace(partial, shape=(count or 0, columns))
            maps.append(_last_step(plan, partial, total, _ADDING, {}))
    with plan.only_compiling() if count is None else contextlib.nullcontext():  # More rows must not compile.
        run_reductions(plan, *maps)


def reduce_columns(
    plan: Plan, x: Operand, y: Operand, kernel: str = _ADDING, scalars: dict[str, float] | None = None
) -> None:
    """Reduce the first axis of `x`, in a fixed order. The usual kernel adds."""
    run_reductions(plan, _last_step(plan, x, y, kernel, scalars or {}))


def clear(plan: Plan, y: Operand) -> None:
    """Fill with zeros."""
    reduce_columns(plan, plan.scratch((0, *y.shape), arithmetic(y.dtype)), y)


def run_reductions(plan: Plan, *maps: MapTask) -> None:
    if settled := tuple(task.settled(keep_rows=False) for task in maps if math.prod(task.shape)):
        plan.add(ReduceTask(settled))


def _last_step(plan: Plan, x: Operand, y: Operand, kernel: str, scalars: dict[str, float]) -> MapTask:
    """The task that writes `y`. Where `x` has too many rows for one, those that come before it are added here."""

    def step(rows: Operand, bands: int, result: Operand) -> MapTask:
        first = rows.split(0, bands, rows.shape[0] // bands).stepping(1)
        return MapTask(kernel, first.shape, {"x": first}, {"y": result}, scalars)

    rows, *columns = x.shape
    reach = min(_REACH, plan.device.max_binding_size or _REACH)
    limit = min(plan.device.reduce_depth, max(reach // max(abs(x.strides[0]), 1), 2))
    if rows <= limit:
        if y.dtype != x.dtype:
            # More rows would need the kernel that keeps its dtype, and a new row count must not compile.
            with plan.only_compiling():
                run_reductions(plan, step(x, 1, replace(x.sliced(0, 0, 1), arg=y.arg)))
        return step(x, 1, y)
    bands, left = divmod(rows, symbolic.apply(_band_height, rows, limit))
    halfway = plan.scratch((bands + bool(left), *columns), arithmetic(x.dtype))
    run_reductions(plan, step(x.sliced(0, 0, rows - left), bands, halfway.sliced(0, 0, bands)))
    if left:
        run_reductions(plan, step(x.sliced(0, rows - left, rows), 1, halfway.sliced(0, bands, bands + 1)))
    return _last_step(plan, halfway, y, kernel, scalars)


def _band_height(rows: int, limit: int) -> int:
    """One that divides the rows spares a launch for the remainder."""
    return next((height for height in range(limit, max(limit // 6, 1), -1) if rows % height == 0), limit)


def _run_passes(plan: Plan, task: RowTask) -> int | None:
    launcher = plan.device.launcher(task.family)
    task = _through_copies(plan, task, functools.partial(_is_scattered, plan))
    task = _through_copies(plan, task, functools.partial(launcher.prefers_copy, task))
    splits = launcher.splits(plan, task)
    if splits > 1:
        task = replace(task, totals=plan.scratch((task.passes, task.rows, splits, PASS_BYTES), UINT8))
    passes = range(task.passes + 1) if splits > 1 else [task.passes]
    return [launcher.prepare(plan, replace(task, current_pass=each)) for each in passes][-1]


def _is_scattered(plan: Plan, operand: Operand) -> bool:
    """Whether a device that limits its bindings could not cover it in a few stretches of rows."""
    if plan.device.max_binding_size is None:
        return False
    low, high = strides.extent(operand)
    if high - low <= plan.device.max_binding_size:
        return False
    steps = [abs(stride) for size, stride in zip(operand.shape, operand.strides) if size > 1 and stride]
    return operand.access == "strided" or steps != sorted(steps, reverse=True)


def _through_copies(plan: Plan, task: RowTask, chosen: Callable[[Operand], bool]) -> RowTask:
    inputs = {name: plan.contiguous_input(x) if x and chosen(x) else x for name, x in task.inputs.items()}
    outputs = {name: plan.contiguous_output(y) if y and chosen(y) else y for name, y in task.outputs.items()}
    return replace(task, inputs=inputs, outputs=outputs).settled(keep_rows=True)
