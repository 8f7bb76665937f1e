"""The launches of attention's backward pass: the gradient of q, and then those of k and v."""

import math
from typing import Any

from nkern.cuda.launch import attention_tuning as tuning
from nkern.cuda.launch.attention_layouts import Layouts, columns_of
from nkern.cuda.launch.attention_sm90 import counters, launch_sm90
from nkern.cuda.launch.layouts import axis_layout, layout, matrix, shared
from nkern.cuda.params.attention import Rows, Saved, Statistics
from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.mma import QUAD
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.attention import AttentionGradientTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const

_SAVED_LOADS = 4  # Of each row of y and of its gradient, that a thread has in flight together.


def prepare(plan: Plan[CudaDevice], task: AttentionGradientTask) -> None:
    loader = plan.device.loader
    query_tiles, key_tiles = tuning.for_backward(task, loader)
    queries, keys = Layouts(task, loader, query_tiles), Layouts(task, loader, key_tiles, by_keys=True)
    statistics = _statistics(plan, task, queries, key_tiles.columns)
    own, others = (task.q, task.grad), (task.k, task.v)
    given, d_k, d_v = (
        (_saved(task, queries), statistics, queries.result(task.d_q)),
        keys.result(task.d_k),
        keys.result(task.d_v),
    )
    if query_tiles.engine == "sm90":
        first, second = counters(plan, queries, keys)
        launch_sm90(plan, queries, first, "backward_sm90.by_queries", own, others, given)
        launch_sm90(plan, keys, second, "backward_sm90.by_keys", others, own, (d_k, d_v), statistics)
        return
    _launch(plan, queries, "run_queries", (*_staged(queries, own, others), *given))
    operands, pitch = _staged(keys, others, own), statistics.shared.pitch.value
    offset = keys.allocate(2 * pitch)
    statistics = statistics._replace(shared=statistics.shared._replace(address=Const(offset)))
    target = shared(offset, pitch, keys.spec, task.arithmetic)._replace(rows=Const(2))
    copying = (
        target,
        layout(
            [(key_tiles.columns, key_tiles.warps * WARP // key_tiles.columns, 1)], [(1, key_tiles.columns, 1)], [(0, 0)]
        ),
    )
    for results in [(d_k, None), (None, d_v)] if tuning.are_apart(task, key_tiles) else [(d_k, d_v)]:
        _launch(plan, keys, "run_keys", (*operands, statistics, copying, *results))


def _statistics(plan: Plan[CudaDevice], task: AttentionGradientTask, queries: Layouts, step: int) -> Statistics:
    (batches, _, heads, _), rows, dtype = task.q.shape, queries.tiles.rows, task.arithmetic
    every = plan.scratch((batches, heads, 2, queries.row_tiles * rows), dtype)
    by_step = shared(0, step * dtype.itemsize, queries.spec._replace(vec=2), dtype)
    return Statistics(
        matrix(every, queries.spec, (1, 1))._replace(rows=Const(2)), Const(rows), by_step, columns_of(step, 2)
    )


def _saved(task: AttentionGradientTask, kernel: Layouts) -> Saved:
    vec, width = min(tuning.vec_of(task.grad), tuning.vec_of(task.y)), kernel.tiles.padded(task.y)
    span = math.gcd(width, QUAD * vec * _SAVED_LOADS)
    columns = axis_layout([(1, QUAD, vec)], range(0, span, QUAD * vec))
    grad, y = (Rows(kernel.by_head(operand, vec, width), columns) for operand in (task.grad, task.y))
    grad_lse = task.grad_lse and kernel.statistic(task.grad_lse)
    return Saved(grad, y, kernel.statistic(task.lse), grad_lse, Const(width), Const(span))


def _staged(kernel: Layouts, held: tuple[Operand, Operand], streamed: tuple[Operand, Operand]) -> tuple[Any, ...]:
    return *(kernel.staged(operand, is_held=True) for operand in held), *map(kernel.staged, streamed)


def _launch(plan: Plan[CudaDevice], kernel: Layouts, template: str, given: tuple[Any, ...]) -> None:
    tree = kernel.schedule(), kernel.scoring(), kernel.accumulator(kernel.tiles.columns), *given
    block = Block(kernel.tiles.warps * WARP, 1, kernel.shared_bytes)
    launch(plan, calling(f"templates.attention.backward.{template}", tree), block, kernel.work_tiles)
