"""Shares attention's gradients among threads, and adds up their partial sums."""

from nkern.core import symbolic
from nkern.core.strides import ceil_div
from nkern.cpu.kernels.attention.backward import QUERIES
from nkern.cpu.launch.heads import batch_of, by_head, scoring_of, shares_of, statistic, workspace
from nkern.cpu.launch.operands import vector_lanes
from nkern.cpu.params.attention import KEYS, MARGIN, Gradients
from nkern.cpu.params.rows import Line
from nkern.cpu.runtime.kernel import launch
from nkern.ir.attention import AttentionGradientTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_reductions
from nkern.ir.task import MapTask

_ITEMS = 32  # The splits decide the bits, so they cannot follow the threads.
_SPLITS_A_HEAD = 8  # Of q, which bounds the partial sums by a multiple of its size.
_LEAST_ROWS = 512  # Of a split: with fewer, its partial sums would cost a good part of its time.


def prepare(plan: Plan, task: AttentionGradientTask) -> None:
    real, lanes = task.arithmetic, vector_lanes(task.arithmetic)
    batch = batch_of(task.q, task.k, task.v, task.sequences, None, (task.scores.before, task.scores.after))
    heads, rows = batch.count * batch.kv_heads, task.q.shape[0] * batch.queries * batch.group
    most = _SPLITS_A_HEAD * batch.group
    splits = symbolic.apply(min, most, ceil_div(_ITEMS, heads), ceil_div(rows, batch.count * _LEAST_ROWS))
    shares = shares_of(heads * splits, 5 * rows * batch.keys * batch.kv_heads * batch.size, splits)

    def partial_sums(total: Operand) -> Operand:
        """A head's keys lie together."""
        entries, keys, kv_heads, size = total.shape
        return plan.scratch((splits, entries, kv_heads, keys, size), real).permuted([0, 1, 3, 2, 4])

    def by_split(partials: Operand) -> Line:
        line = by_head(partials.stepping(0), real)
        return line._replace(jumps=(*line.jumps, partials.strides[0]))

    d_k, d_v = partial_sums(task.d_k), partial_sums(task.d_v)
    grad_lse = statistic(task.grad_lse, task.q, real)
    gradients = Gradients(by_head(task.grad, real), grad_lse, by_head(task.d_q, real), by_split(d_k), by_split(d_v))
    panel_rows = 3 * KEYS + QUERIES + 2 * batch.size + batch.value_size + 3 * MARGIN
    arrays = *(by_head(x, real) for x in (task.q, task.k, task.v, task.y)), statistic(task.lse, task.q, real)
    work = workspace(plan, shares, 3 * lanes + 2 * KEYS, panel_rows)
    tree = shares, batch, scoring_of(task.scores, real), *arrays, gradients, work
    launch(plan, "kernels.attention.backward.attend_bwd", tree, lanes, shares.chunks)
    for partials, total in (d_k, task.d_k), (d_v, task.d_v):
        run_reductions(plan, MapTask("movement.column_sums", total.shape, {"x": partials.stepping(0)}, {"y": total}))
