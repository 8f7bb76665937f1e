"""RWKV's recurrences, which return the result and the new state and change no argument, and sampling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.reference.activation import sigmoid
from nkern.reference.base import Array, wide

Pair = tuple[Array, Array]


def _scan(step: Callable[..., Pair], state: Array, seqs: Any, *inputs: Array) -> Pair:
    """`step(entry, *one token of each input)` gives that token's result and the next entry."""
    inputs = np.broadcast_arrays(*map(wide, inputs))
    y, state = np.zeros(inputs[0].shape), wide(state)
    if seqs is None:
        places: list[Any] = [(slot, (slot, t)) for slot, t in np.ndindex(y.shape[:2])]
    else:
        places = [(slot, row) for row, slot in enumerate(np.repeat(seqs.slots, seqs.lengths))]
    for slot, place in places:
        y[place], state[slot] = step(state[slot], *(x[place] for x in inputs))
    return y, state


def token_shift(x: Array, mix: Array, state: Array, *, seqs: Any = None, update: bool = False) -> Pair:
    y, updated = _scan(lambda previous, x, mix: (mix * x + (1 - mix) * previous, x), state, seqs, x, mix)
    return y, updated if update else wide(state)


def channel_mix(r: Array, v: Array, x: Array, state: Array, *, seqs: Any = None) -> Pair:
    return _scan(lambda _, r, v, x: (sigmoid(r) * v, x), state, seqs, r, v, x)


def time_mix_v4(
    r: Array, k: Array, v: Array, log_decay: Array, first: Array, state: Array, *, seqs: Any = None
) -> Pair:
    def step(entry: Array, r: Array, k: Array, v: Array, w: Array, u: Array) -> Pair:
        def merged(past: Array, now: Array) -> Array:
            peak = np.maximum(past, now)
            old, new = np.exp(past - peak), np.exp(now - peak)
            return np.stack([old * entry[0] + new * v, old * entry[1] + new, peak])

        num, den, _ = merged(entry[2], u + k)
        return sigmoid(r) * num / den, merged(entry[2] + w, k)

    return _scan(step, state, seqs, r, k, v, log_decay, first)


def time_mix_v6(
    r: Array, k: Array, v: Array, log_decay: Array, first: Array, state: Array, *, seqs: Any = None
) -> Pair:
    def step(entry: Array, r: Array, k: Array, v: Array, w: Array, u: Array) -> Pair:
        added = k[..., None] * v[:, None]
        return (r[..., None] * (entry + u[..., None] * added)).sum(1), np.exp(w)[..., None] * entry + added

    return _scan(step, state, seqs, r, k, v, log_decay, first)


time_mix_v5 = time_mix_v6


def time_mix_v7(
    r: Array, k: Array, v: Array, log_decay: Array, a: Array, b: Array, state: Array, *, seqs: Any = None
) -> Pair:
    def step(entry: Array, r: Array, k: Array, v: Array, w: Array, a: Array, b: Array) -> Pair:
        z = (a[..., None] * entry).sum(1)
        entry = np.exp(w)[..., None] * entry + b[..., None] * z[:, None] + k[..., None] * v[:, None]
        return (r[..., None] * entry).sum(1), entry

    return _scan(step, state, seqs, r, k, v, log_decay, a, b)


def sample(
    logits: Array, uniform: Array, *, temperature: float = 1.0, top_p: float = 1.0, top_k: int | None = None,
    min_p: float = 0.0,
) -> Array:  # fmt: skip
    def draw(row: Array, number: float) -> int:
        row = np.where(np.isnan(row), -np.inf, row)
        if temperature == 0 or np.isinf(row.max()):
            return int(row.argmax())
        masses = np.exp((row - row.max()) / temperature)
        if top_k:
            masses = masses * (row >= np.sort(row)[-top_k:][0])
        if top_p < 1:
            ordered = np.sort(masses)[::-1]
            masses = masses * (masses >= ordered[(ordered.cumsum() >= top_p * ordered.cumsum()[-1]).argmax()])
        masses = masses * (masses >= min_p)
        kept, running = masses.nonzero()[0], masses[masses > 0].cumsum()
        return kept[min(np.searchsorted(running, number * running[-1], "right"), len(kept) - 1)]

    rows = wide(logits).reshape(-1, logits.shape[-1])
    return np.array(list(map(draw, rows, wide(uniform).ravel())), np.int32).reshape(logits.shape[:-1])
