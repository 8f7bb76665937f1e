"""The planners of `nkern.ops.attention`. A dense batch has no `sequences`."""

import math
from dataclasses import replace
from typing import Any

from nkern.core import symbolic
from nkern.core.dtypes import BOOL, INT32, INT64, UINT8
from nkern.core.strides import Shape
from nkern.errors import ShapeError
from nkern.ir.attention import (
    LARGEST_HEAD,
    UNBOUNDED,
    AppendTask,
    AttentionGradientTask,
    AttentionTask,
    Paging,
    Scores,
)
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.reduce import clear
from nkern.ir.task import MapTask
from nkern.ops import checks
from nkern.ops.attention.guards import guard_pages

Maybe = Operand | None

_FEW_CHANNELS = 8  # Of v, where only the lse is wanted: as many as one wide load takes.


def forward(plan: Plan, *options: Any, q: Operand, k: Operand, v: Operand, mask: Maybe, sequences: Maybe) -> None:
    batch = _Batch(plan, q, sequences)
    scores = _checked_inputs(batch, q, k, v, mask, options)
    y = plan.result(_widened(q, v), q.dtype, checks.compatible_dtypes(q.dtype), in_place=False)
    lse = plan.result(q.shape[:-1], plan.arithmetic, (plan.arithmetic,), in_place=False)
    if q.size and k.size:
        operands = batch.read(q), batch.read(k), batch.read(v), batch.written(y)
        plan.add(AttentionTask(*operands, scores, sequences, batch.dense(lse)))
    elif q.size:
        clear(plan, y)
        clear(plan, lse)
        plan.map(MapTask("elementwise.add", lse.shape, {"a": lse, "b": None}, {"y": lse}, {"number": -math.inf}))


def backward(
    plan: Plan, *options: Any, grad: Operand, q: Operand, k: Operand, v: Operand, y: Operand, lse: Operand,
    grad_lse: Maybe, mask: Maybe, sequences: Maybe,
) -> None:  # fmt: skip
    batch = _Batch(plan, q, sequences)
    scores = _checked_inputs(batch, q, k, v, mask, options)
    for operand in grad, y:
        checks.same_dtype(plan, q, operand)
        checks.has_shape(plan, operand, _widened(q, v), f"for q of shape {q.shape} and v of shape {v.shape}")
    for statistic in lse, grad_lse:
        checks.has_dtype(plan, statistic, (plan.arithmetic,), f" because q is {q.dtype}")
        checks.has_shape(plan, statistic, q.shape[:-1], f"for q of shape {q.shape}")
    gradients = [checks.result_like(plan, primal, in_place=False) for primal in (q, k, v)]
    if not (q.size and k.size):
        for gradient in gradients:
            clear(plan, gradient)
        return
    q, k, v, y, grad = map(batch.read, (q, k, v, y, grad))
    lse, grad_lse = batch.dense(lse), grad_lse and batch.dense(grad_lse)
    if scores.mask and scores.mask.dtype != UINT8:
        scores, lse = _shifted(plan, q, k, v, scores, lse)
    plan.add(AttentionGradientTask(q, k, v, y, scores, sequences, lse, grad, grad_lse, *map(batch.written, gradients)))


def _shifted(plan: Plan, q: Operand, k: Operand, v: Operand, scores: Scores, lse: Operand) -> tuple[Scores, Operand]:
    """The scores less their lse, and the lse of those: what rounding took from the first.

    Where a mask adds something like -1e9 to every key of a query, the log of their number is lost in its lse.
    """
    assert scores.mask
    scores = replace(scores, shift=lse.permuted([0, 2, 1]).unsqueezed().broadcast(scores.mask.shape))
    v = v.sliced(3, 0, symbolic.apply(min, v.shape[3], _FEW_CHANNELS))
    remainder = plan.scratch(lse.shape, lse.dtype)
    plan.add(AttentionTask(q, k, v, plan.scratch(_widened(q, v), q.dtype), scores, None, remainder))
    return scores, remainder


def paged(
    plan: Plan, *options: Any, q: Operand, k_pages: Operand, v_pages: Operand, page_table: Operand, lengths: Operand,
    sequences: Maybe,
) -> None:  # fmt: skip
    batch = _Batch(plan, q, sequences)
    paging = _checked_pages(batch, q, k_pages, v_pages, page_table, lengths)
    _check_heads(plan, q, k_pages, v_pages)
    scores = _scores(plan, q, None, True, *options)
    y = plan.result(_widened(q, v_pages), q.dtype, checks.compatible_dtypes(q.dtype), in_place=False)
    for pages in k_pages, v_pages:  # A profile cannot know the lengths, so it counts full slots.
        plan.moves(pages, min(batch.count * page_table.shape[1], paging.pages))
    if q.size:
        guard_pages(plan, paging, q, sequences, scores.before)
        k_pages, v_pages = map(plan.with_contiguous_rows, (k_pages, v_pages))
        plan.add(AttentionTask(batch.read(q), k_pages, v_pages, batch.written(y), scores, sequences, None, paging))


def append(
    plan: Plan, *, k: Operand, v: Operand, k_pages: Operand, v_pages: Operand, page_table: Operand, lengths: Operand,
    sequences: Maybe,
) -> None:  # fmt: skip
    batch = _Batch(plan, k, sequences)
    paging = _checked_pages(batch, k, k_pages, v_pages, page_table, lengths)
    checks.same_dtype(plan, k, v)
    for new, pages in (k, k_pages), (v, v_pages):
        _check_head_size(plan, pages)
        checks.has_shape(plan, new, (*k.shape[:-2], *pages.shape[2:]), f"for {pages.name} of shape {pages.shape}")
    for updated in k_pages, v_pages, lengths:
        plan.check_updated(updated)
    plan.moves(k_pages, 0)
    plan.moves(v_pages, 0)
    if math.prod(k.shape[:-2]):
        guard_pages(plan, paging, k, sequences, None)
        k_pages, v_pages = (plan.with_contiguous_rows(pages, updated=True) for pages in (k_pages, v_pages))
        plan.add(AppendTask(batch.read(k), batch.read(v), k_pages, v_pages, paging, sequences))


class _Batch:
    """The leading axes of an op's arrays. A task sees a packed batch as a dense one with a single entry."""

    def __init__(self, plan: Plan, first: Operand, sequences: Maybe) -> None:
        self.plan, self.is_packed = plan, sequences is not None
        checks.floats(plan, first)
        self.check_axes(first)
        self.count = (sequences or first).shape[0]
        if sequences:
            plan.moves(sequences, 0)

    def check_axes(self, x: Operand) -> None:
        if len(x.shape) != 4 - self.is_packed:
            expected = "(A, H, D) with seqs" if self.is_packed else "(B, T, H, D), or (A, H, D) with seqs"
            raise checks.misshapen(self.plan, x, expected)
        if x.shape[-3] >= UNBOUNDED:
            raise checks.misshapen(self.plan, x, f"fewer than {UNBOUNDED} tokens")

    def dense(self, x: Operand) -> Operand:
        return x.view((1, *x.shape), (0, *x.strides)) if self.is_packed else x

    def read(self, x: Operand) -> Operand:
        return self.dense(self.plan.with_contiguous_rows(x))

    def written(self, y: Operand) -> Operand:
        return self.dense(y.contiguous_rows() or self.plan.contiguous_output(y))


def _widened(q: Operand, v: Operand) -> Shape:
    """The shape of y."""
    return (*q.shape[:-1], v.shape[-1])


def _checked_inputs(batch: _Batch, q: Operand, k: Operand, v: Operand, mask: Maybe, options: Any) -> Scores:
    plan = batch.plan
    for operand in k, v:
        checks.same_dtype(plan, q, operand)
        batch.check_axes(operand)
    checks.has_shape(plan, k, (q.shape[0], *k.shape[1:]), f"for q of shape {q.shape}")
    checks.has_shape(plan, v, _widened(k, v), f"for k of shape {k.shape}")
    _check_heads(plan, q, k, v)
    if mask and batch.is_packed:
        raise ValueError(f"{plan.op}: mask is an array, expected None with seqs")
    return _scores(plan, q, mask and _checked_mask(plan, q, k, mask), *options)


def _check_heads(plan: Plan, q: Operand, k: Operand, v: Operand) -> None:
    _check_head_size(plan, q)
    _check_head_size(plan, v)
    checks.has_shape(plan, k, _widened(k, q), f"for q of shape {q.shape}")
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads % kv_heads if kv_heads else heads:
        raise ShapeError(f"{plan.op}: {k.name} has {kv_heads} heads, expected a number that divides q's {heads}")


def _check_head_size(plan: Plan, x: Operand) -> None:
    if not 1 <= x.shape[-1] <= LARGEST_HEAD:
        raise checks.misshapen(plan, x, f"heads of 1 to {LARGEST_HEAD} channels")


def _checked_mask(plan: Plan, q: Operand, k: Operand, mask: Operand) -> Operand:
    checks.has_dtype(plan, mask, (BOOL, UINT8, *checks.compatible_dtypes(q.dtype)), f" because q is {q.dtype}")
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if not checks.broadcasts_to(mask.shape, shape):
        raise checks.misshapen(plan, mask, f"one that broadcasts to (B, H, Tq, Tk) = {shape}")
    return mask.stored().broadcast(shape)


def _scores(plan: Plan, q: Operand, mask: Maybe, causal: Any, scale: Any, window: Any, softcap: Any) -> Scores:
    checks.boolean(plan, "causal", causal)
    window, softcap = checks.count_or_none(plan, "window", window), checks.softcap(plan, softcap)
    scale = int(q.shape[-1]) ** -0.5 if scale is None else checks.finite(plan, "scale", scale)
    reach = UNBOUNDED if window is None else min(window - 1, UNBOUNDED)
    return Scores(scale, softcap, reach, 0 if causal else reach, mask)


def _checked_pages(
    batch: _Batch, first: Operand, k_pages: Operand, v_pages: Operand, table: Operand, lengths: Operand
) -> Paging:
    plan = batch.plan
    checks.floats(plan, first, k_pages)
    checks.same_dtype(plan, k_pages, v_pages)
    for pages in k_pages, v_pages:
        if len(pages.shape) != 4 or not math.prod(pages.shape[:3]):
            raise checks.misshapen(plan, pages, "(pages, page_size, Hkv, D), none of them 0")
    checks.has_shape(plan, v_pages, _widened(k_pages, v_pages), f"for k_pages of shape {k_pages.shape}")
    for indices in table, lengths:
        checks.has_dtype(plan, indices, (INT32, INT64))
    if len(table.shape) != 2 or not 0 < table.shape[1] * k_pages.shape[1] < UNBOUNDED:
        raise checks.misshapen(plan, table, f"(slots, most pages), with room for 1 to {UNBOUNDED - 1} tokens in a slot")
    checks.has_shape(plan, lengths, table.shape[:1], f"for page_table of shape {table.shape}")
    if batch.count > table.shape[0]:
        raise ShapeError(f"{plan.op}: slot {batch.count - 1} is out of range for page_table of shape {table.shape}")
    return Paging(table, lengths, *k_pages.shape[:2])
