"""Attention with every score stored. `append_kv` returns the new pages and lengths, and changes no argument."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nkern.reference.base import Array, Maybe, wide


def _sequences(x: Array, seqs: Any) -> Iterator[tuple[int, Any]]:
    """Each sequence's slot, and the index of its rows."""
    if seqs is None:
        return enumerate(range(len(x)))
    stops = np.cumsum(seqs.lengths, dtype=int)
    return zip(seqs.slots, map(slice, stops - seqs.lengths, stops))


def _by_head(x: Array, heads: int) -> Array:
    """(T, Hkv, D) as (H, T, D)."""
    return np.repeat(wide(x), heads // x.shape[1], 1).swapaxes(0, 1)


def _weights(
    q: Array, k: Array, mask: Maybe, causal: bool = False, scale: float | None = None, window: int | None = None,
    softcap: float | None = None,
) -> tuple[Array, Array, Any]:  # fmt: skip
    """Of one sequence, by head: the softmax, its log-sum-exp, and the slope of a score in `q . k`."""
    slope: Any = q.shape[-1] ** -0.5 if scale is None else scale
    scores = slope * (q @ k.mT)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
        slope = slope * (1 - (scores / softcap) ** 2)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype in (bool, np.uint8) else scores + wide(mask)
    queries, keys = scores.shape[1:]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    scores = np.where(((behind >= 0) | (not causal)) & (abs(behind) < (window or np.inf)), scores, -np.inf)
    peak = np.nan_to_num(scores.max(-1, keepdims=True, initial=-np.inf), neginf=0)
    terms = np.exp(scores - peak)
    total = terms.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return terms / np.where(total == 0, 1, total), (peak + np.log(total))[..., 0], slope


def by_sequence(q: Array, k: Array, *others: Array, mask: Maybe = None, seqs: Any = None, **options: Any) -> Any:
    """For each: the index of its rows, its part of each array by head, and what `_weights` gives."""
    masks = None if mask is None else np.broadcast_to(mask, (len(q), q.shape[2], q.shape[1], k.shape[1]))
    for _, rows in _sequences(q, seqs) if q.shape[-2] else ():
        parts = [_by_head(x[rows], q.shape[-2]) for x in (q, k, *others)]
        yield rows, parts, *_weights(parts[0], parts[1], None if masks is None else masks[rows], **options)


def attention(q: Array, k: Array, v: Array, *, return_lse: bool = False, **options: Any) -> Any:
    y, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.zeros(q.shape[:-1])
    for rows, (_, _, values), weights, sums, _ in by_sequence(q, k, v, **options):
        y[rows], lse[rows] = (weights @ values).swapaxes(0, 1), sums.T
    return (y, lse) if return_lse else y


def attention_bwd(
    grad: Array, q: Array, k: Array, v: Array, y: Array, lse: Array, *, grad_lse: Maybe = None, **options: Any
) -> tuple[Array, Array, Array]:
    """The weights are worked out afresh, so `lse` is not read."""
    d_q, d_k, d_v = np.zeros(q.shape), np.zeros(k.shape), np.zeros(v.shape)
    delta = (wide(grad) * wide(y)).sum(-1) - (0 if grad_lse is None else wide(grad_lse))
    for rows, (queries, keys, values, grads), weights, _, slope in by_sequence(q, k, v, grad, **options):
        d_scores = weights * (grads @ values.mT - delta[rows].T[..., None]) * slope
        d_q[rows] = (d_scores @ keys).swapaxes(0, 1)
        for total, terms in (d_k, d_scores.mT @ queries), (d_v, weights.mT @ grads):
            total[rows] = np.sum(np.split(terms, k.shape[-2]), 1).swapaxes(0, 1)
    return d_q, d_k, d_v


def _places(pages: Array, table: Array, tokens: Array) -> tuple[Array, Array]:
    return table[tokens // pages.shape[1]], tokens % pages.shape[1]


def append_kv(
    k: Array, v: Array, k_pages: Array, v_pages: Array, page_table: Array, lengths: Array, *, seqs: Any = None
) -> tuple[Array, Array, Array]:
    k_pages, v_pages, lengths = wide(k_pages), wide(v_pages), lengths.copy()
    for slot, rows in _sequences(k, seqs):
        places = _places(k_pages, page_table[slot], lengths[slot] + np.arange(len(k[rows])))
        k_pages[places], v_pages[places] = wide(k[rows]), wide(v[rows])
        lengths[slot] += len(k[rows])
    return k_pages, v_pages, lengths


def paged_attention(
    q: Array, k_pages: Array, v_pages: Array, page_table: Array, lengths: Array, *, seqs: Any = None,
    window: int | None = None, **options: Any,
) -> Array:  # fmt: skip
    y = np.zeros((*q.shape[:-1], v_pages.shape[-1]))
    for slot, rows in _sequences(q, seqs):
        if queries := len(q[rows]):
            first = 0 if window is None else max(int(lengths[slot]) - queries - window + 1, 0)
            places = _places(k_pages, page_table[slot], np.arange(first, lengths[slot]))
            arrays = q[rows][None], k_pages[places][None], v_pages[places][None]
            y[rows] = attention(*arrays, causal=True, window=window, **options)[0]
    return y
