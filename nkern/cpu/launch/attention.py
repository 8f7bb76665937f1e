"""Shares attention among threads. In a packed batch each sequence takes the kernel that suits its length."""

from nkern.core import symbolic
from nkern.core.strides import ceil_div
from nkern.cpu.kernels.attention import decode, forward
from nkern.cpu.launch.heads import batch_of, by_head, scoring_of, scratch_of, shares_of, statistic, workspace
from nkern.cpu.launch.operands import vector_lanes
from nkern.cpu.params.attention import FEW_ROWS, KEYS, MARGIN, Batch
from nkern.cpu.runtime import threads
from nkern.cpu.runtime.kernel import launch
from nkern.ir.attention import LARGEST_HEAD, AttentionTask
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const

_MOST_PANELS = 4  # They share the widening of a block of keys, and their sums stay in the second-level cache.
_ITEMS_A_THREAD = 4
_DECODING_ITEMS = 64  # Enough for most machines' cores. The splits decide the bits, so they cannot follow the threads.
_MOST_SPLITS = 32
_HEADS_TOGETHER = 32
_ROWS_TO_READ = 8  # To read a key takes about as long as to multiply it by so many rows.


def prepare(plan: Plan, task: AttentionTask) -> None:
    band = task.scores.before, task.scores.after
    batch = batch_of(task.q, task.k, task.v, task.sequences, task.paging, band)
    has_many_rows = batch.queries * batch.group > FEW_ROWS
    if has_many_rows:
        _attend(plan, task, batch)
    if task.sequences or not has_many_rows:
        _decode(plan, task, batch)


def _terms_a_row(task: AttentionTask) -> int:
    keys = task.paging.capacity if task.paging else task.k.shape[1]
    return keys * (task.k.shape[3] + task.v.shape[3]) * task.k.shape[2]


def _attend(plan: Plan, task: AttentionTask, batch: Batch) -> None:
    real, lanes, rows = task.arithmetic, vector_lanes(task.arithmetic), batch.queries * batch.group
    all_rows = task.q.shape[0] * rows
    cores = threads.worth(1 << 16)
    height = lanes * symbolic.apply(
        _within, all_rows * batch.kv_heads // (lanes * cores * _ITEMS_A_THREAD), _MOST_PANELS
    )
    tiles = rows // height + batch.count if task.sequences else batch.count * ceil_div(rows, height)
    shares = shares_of(tiles * batch.kv_heads, all_rows * _terms_a_row(task), extent=height)
    state_rows = forward.QUERIES + batch.size + batch.value_size + 2 * MARGIN
    work = workspace(plan, shares, lanes + 2 * KEYS, 2 * KEYS + _MOST_PANELS * state_rows)
    arrays = (by_head(x, real) for x in (task.q, task.k, task.v, task.y))
    tree = shares, batch, scoring_of(task.scores, real), *arrays, statistic(task.lse, task.q, real), work
    launch(plan, "kernels.attention.forward.attend", tree, lanes, shares.chunks)


def _decode(plan: Plan, task: AttentionTask, batch: Batch) -> None:
    real, lanes = task.arithmetic, vector_lanes(task.arithmetic)
    rows = symbolic.apply(min, batch.queries * batch.group, FEW_ROWS)
    together = (
        symbolic.apply(min, batch.kv_heads, _HEADS_TOGETHER) if abs(task.k.strides[2]) < abs(task.k.strides[1]) else 1
    )
    runs = batch.count * ceil_div(batch.kv_heads, together)
    splits = symbolic.apply(_within, _DECODING_ITEMS // runs, _MOST_SPLITS)
    shares = shares_of(runs * splits, batch.count * (rows + _ROWS_TO_READ) * _terms_a_row(task), splits, together)
    heads = batch.count * batch.kv_heads
    partials = scratch_of(plan.scratch((1, heads * rows * splits, decode.SUMS + LARGEST_HEAD), real))
    work = workspace(plan, shares, 3 * together * rows, 0)
    q, k, v, y = (by_head(x, real) for x in (task.q, task.k, task.v, task.y))
    tree = shares, batch, scoring_of(task.scores, real), q, k, v, partials, work
    launch(plan, "kernels.attention.decode.decode", tree, lanes, shares.chunks)
    shares = shares_of(heads, heads * rows * splits * batch.value_size, splits)
    ending = shares, batch, partials, y, statistic(task.lse, task.q, real), Const(lanes)
    launch(plan, "kernels.attention.decode.merge", ending, lanes, shares.chunks)


def _within(number: int, most: int) -> int:
    return min(max(number, 1), most)
