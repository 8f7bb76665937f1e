"""What a target is asked to do for attention, on operands that have no address yet.

Nothing here is empty. The last axis of q, k, v, y, the pages and the gradients is contiguous. Every other stride may be
anything, 0 among them for an input, and addresses are aligned only to an element. No output shares memory with another
operand, and an output may have any dtype that mixes with q's. Sizes, strides and scalars may be symbolic.

Query head h reads head `h // group` of k and v. In a sequence of Tq queries and Tk keys, query i stands at position
`p = i + Tk - Tq`, which may be negative. A query that sees no key gives zeros, an lse of -inf and zero gradients.

A batch is laid out in one of three ways:

            rows of q and y                   rows of k and v
    dense   [b, 0:Tq]                         [b, 0:Tk]
    packed  [0, first:first + length]         the same rows
    paged   as dense (slot b), or as packed   `lengths[slot]` tokens, found through `Paging.table[slot]`

What lies outside a sequence's own rows has no effect on it, even NaN.
"""

from dataclasses import dataclass

from nkern.core.dtypes import DType, arithmetic
from nkern.ir.operand import Operand
from nkern.ir.task import Task

LARGEST_HEAD = 256
UNBOUNDED = 1 << 30
"""More than any sequence's tokens, and small enough to add to a position in 32 bits."""


@dataclass(frozen=True)
class Scores:
    """`s = scale * (q . k)`; then `s = softcap * tanh(s / softcap)`; then the mask; and -inf outside the band."""

    scale: float
    """Finite, of either sign, or 0."""
    softcap: float | None
    """Finite and positive."""
    before: int
    after: int
    """The band: a query at p sees the keys from `p - before` to `p + after`. Both are from 0 to UNBOUNDED."""
    mask: Operand | None = None
    """(B, H, Tq, Tk) with any strides, for dense batches only. uint8 is nonzero for a key that is seen.

    A floating one, of any dtype that mixes with q's, is added. It may hold -inf, or the least finite number, which must
    stay finite: a row of those sees every key.
    """
    shift: Operand | None = None
    """The same shape, with one number for each query. It is subtracted after a floating mask, unless it is -inf."""


@dataclass(frozen=True)
class Paging:
    """Token j of slot s is at `pages[table[s, j // page_size], j % page_size]`. Each array is int32 or int64.

    Their values are checked only by the kernels. On the CPU, outside a graph, a bad one raises IndexError first.
    """

    table: Operand
    """(slots, most pages)"""
    lengths: Operand
    """(slots,)"""
    pages: int
    page_size: int

    @property
    def capacity(self) -> int:
        """The most tokens of a slot: less than UNBOUNDED."""
        return self.table.shape[1] * self.page_size


@dataclass(frozen=True)
class _Attention(Task):
    q: Operand
    """(B, Tq, H, D)"""
    k: Operand
    """(B, Tk, Hkv, D), or (pages, page_size, Hkv, D)."""
    v: Operand
    """Like k, with Dv channels. Both have q's dtype, but pages may have any one that mixes with it."""
    y: Operand
    """(B, Tq, H, Dv)"""
    scores: Scores
    sequences: Operand | None
    """For a packed batch, whose B is 1: contiguous int32 (count, 4), of first row, length, slot and padding.

    The sequences lie end to end and fill the rows. A length may be 0. The contents may change between launches, so a
    grid cannot follow them; but with tiles of M rows, sequence s can own the tiles from `first // M + s`, of
    `rows // M + count` in all, and a tile finds its sequence by bisection.
    """

    @property
    def group(self) -> int:
        """How many query heads share a head of k and v."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def count(self) -> int:
        """Of sequences."""
        return (self.sequences or self.q).shape[0]

    @property
    def arithmetic(self) -> DType:
        return arithmetic(self.q.dtype)


@dataclass(frozen=True)
class AttentionTask(_Attention):
    """`y = softmax(s) @ v`, and `lse = log(sum(exp(s)))`.

    With paging there is no mask, and `scores.after` is 0. Tokens that none of a sequence's queries sees, past its
    length or before its window, have no effect, whatever their pages or their entries in the table hold. A length
    outside 0 to `capacity` makes all of that sequence's y NaN. A page number out of range makes y NaN for the queries
    that see a token of that page, and may for the sequence's others.
    """

    family = "attention"

    lse: Operand | None
    """(B, Tq, H), of the arithmetic's dtype. It is None exactly when there is paging."""
    paging: Paging | None = None


@dataclass(frozen=True)
class AttentionGradientTask(_Attention):
    """The gradients of a dense or packed batch, every element of which is written. Here y and lse are inputs.

    p = exp(s - lse), or 0 where lse is -inf;   delta = sum(grad * y) - grad_lse
    d_s = p * (grad . v - delta) * scale * (1 - tanh^2, if capped)
    d_q = d_s @ k;   d_k = d_s.T @ q;   d_v = p.T @ grad;   the last two summed over each group of heads
    """

    family = "attention_bwd"

    lse: Operand
    grad: Operand
    """Like y. Both have q's dtype."""
    grad_lse: Operand | None
    """Like lse."""
    d_q: Operand
    d_k: Operand
    d_v: Operand


@dataclass(frozen=True)
class AppendTask(Task):
    """Token t of each sequence is cast and written as token `lengths[slot] + t`; then `lengths[slot]` grows.

    A token past the slot's capacity, or whose page number is out of range, is not written, but is still counted, so
    that attention then gives NaN. If a length is outside 0 to `capacity` already, nothing is written and it stays.
    """

    family = "append_kv"

    k: Operand
    """(B, T, Hkv, D)"""
    v: Operand
    """(B, T, Hkv, Dv), of k's dtype."""
    k_pages: Operand
    v_pages: Operand
    """(pages, page_size, Hkv, D or Dv), of one dtype that mixes with k's. They may interleave in one allocation."""
    paging: Paging
    sequences: Operand | None
    """As for attention."""

    @property
    def count(self) -> int:
        return (self.sequences or self.k).shape[0]
