"""The launches of attention's backward pass: the gradient of q, and then those of k and v."""

import math

from nkern.cuda.launch import attention_tuning as tuning
from nkern.cuda.launch.attention_layouts import Layouts, columns_of
from nkern.cuda.launch.attention_sm90 import counters, launch_sm90
from nkern.cuda.launch.attention_staging import launch_staged, staged
from nkern.cuda.launch.layouts import axis_layout, layout, matrix, shared
from nkern.cuda.params.attention import Rows, Saved, Statistics
from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Matrix, ThreadLayout
from nkern.cuda.params.mma import QUAD
from nkern.cuda.runtime.kernel import CudaDevice
from nkern.ir.attention import AttentionGradientTask
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const

_SAVED_LOADS = 4  # Of each row of y and of its gradient, that a thread has in flight together.


def prepare(plan: Plan[CudaDevice], task: AttentionGradientTask) -> None:
    loader = plan.device.loader
    query_tiles, key_tiles = tuning.for_backward(task, loader)
    queries, keys = Layouts(task, loader, query_tiles), Layouts(task, loader, key_tiles, by_keys=True)
    statistics = _statistics(plan, task, queries, key_tiles.columns)
    own, others = (task.q, task.grad), (task.k, task.v)
    given = _saved(task, queries), statistics, queries.result(task.d_q)
    d_k, d_v = keys.result(task.d_k), keys.result(task.d_v)
    if query_tiles.engine == "sm90":
        first, second = counters(plan, queries, keys)
        launch_sm90(plan, queries, first, "backward_sm90.by_queries", own, others, given)
        launch_sm90(plan, keys, second, "backward_sm90.by_keys", others, own, (d_k, d_v), statistics)
        return
    launch_staged(plan, queries, "backward.run_queries", queries.schedule(), (*staged(queries, own, others), *given))
    operands = *staged(keys, others, own), *_staged_statistics(keys, statistics)
    for results in [(d_k, None), (None, d_v)] if tuning.are_apart(task, key_tiles) else [(d_k, d_v)]:
        launch_staged(plan, keys, "backward.run_keys", keys.schedule(), (*operands, *results))


def _statistics(plan: Plan[CudaDevice], task: AttentionGradientTask, queries: Layouts, step: int) -> Statistics:
    (batches, _, heads, _), rows, dtype = task.q.shape, queries.tiles.rows, task.arithmetic
    every = matrix(plan.scratch((batches, heads, 2, queries.row_tiles * rows), dtype), queries.spec, (1, 1))
    by_step = shared(0, step * dtype.itemsize, queries.spec._replace(vec=2), dtype)
    return Statistics(every._replace(rows=Const(2)), Const(rows), by_step, columns_of(step, 2))


def _staged_statistics(keys: Layouts, statistics: Statistics) -> tuple[Statistics, Matrix, ThreadLayout]:
    """With a place in shared memory, and the Matrix and the layout in which a thread copies one number there."""
    step, pitch = keys.tiles.columns, statistics.shared.pitch.value
    offset = keys.allocate(2 * pitch)
    target = shared(offset, pitch, keys.spec, keys.task.arithmetic)._replace(rows=Const(2))
    copying = layout([(step, keys.tiles.warps * WARP // step, 1)], [(1, step, 1)], [(0, 0)])
    return statistics._replace(shared=statistics.shared._replace(address=Const(offset))), target, copying


def _saved(task: AttentionGradientTask, kernel: Layouts) -> Saved:
    vec, width = min(tuning.vec_of(task.grad), tuning.vec_of(task.y)), kernel.tiles.padded(task.y)
    span = math.gcd(width, QUAD * vec * _SAVED_LOADS)
    columns = axis_layout([(1, QUAD, vec)], range(0, span, QUAD * vec))
    grad, y = (Rows(kernel.by_head(operand, vec, width), columns) for operand in (task.grad, task.y))
    grad_lse = task.grad_lse and kernel.statistic(task.grad_lse)
    return Saved(grad, y, kernel.statistic(task.lse), grad_lse, Const(width), Const(span))
