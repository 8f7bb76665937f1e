"""RWKV's recurrences, which return the result and the new state and change no argument, and sampling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.reference.activation import sigmoid
from nkern.reference.base import Array, wide

Pair = tuple[Array, Array]
Arrays = tuple[Array, ...]


def _places(shape: tuple[int, ...], seqs: Any) -> list[Any]:
    """Each token's slot and index."""
    if seqs is None:
        return [(slot, (slot, t)) for slot, t in np.ndindex(shape[:2])]
    return [(slot, row) for row, slot in enumerate(np.repeat(seqs.slots, seqs.lengths))]


def _scan(step: Callable[..., Pair], state: Array, seqs: Any, *inputs: Array) -> Pair:
    """`step(entry, *one token of each input)` gives that token's result and the next entry."""
    inputs = np.broadcast_arrays(*map(wide, inputs))
    y, state = np.zeros(inputs[0].shape), wide(state)
    for slot, place in _places(y.shape, seqs):
        y[place], state[slot] = step(state[slot], *(x[place] for x in inputs))
    return y, state


def _scan_bwd(
    steps: tuple[Callable[..., Pair], Callable[..., Arrays]], state: Array, seqs: Any, grad_state: Array | None,
    grad: Array, *inputs: Array,
) -> Arrays:  # fmt: skip
    """The second step takes the gradients of the first's results and then its arguments, and gives the latter's."""
    (step, step_bwd), (grad, *tokens) = steps, np.broadcast_arrays(wide(grad), *map(wide, inputs))
    state, d_state = wide(state), np.zeros(state.shape) if grad_state is None else wide(grad_state)
    terms, history = np.zeros((len(inputs), *grad.shape)), []
    for slot, place in _places(grad.shape, seqs):
        history.append((slot, place, state[slot].copy()))
        state[slot] = step(state[slot], *(x[place] for x in tokens))[1]
    for slot, place, entry in reversed(history):
        d_entry, *found = step_bwd(grad[place], d_state[slot], entry, *(x[place] for x in tokens))
        for term, gradient in zip(terms, found, strict=True):
            term[place] = gradient
        d_state[slot] = d_entry
    return *(term.sum(tuple(range(term.ndim - x.ndim))) for term, x in zip(terms, inputs)), d_state


def _shift(previous: Array, x: Array, mix: Array) -> Pair:
    return mix * x + (1 - mix) * previous, x


def token_shift(
    x: Array, mix: Array, state: Array, *, seqs: Any = None, update: bool = False, return_state: bool = False
) -> Pair:
    y, updated = _scan(_shift, state, seqs, x, mix)
    return y, updated if update or return_state else wide(state)


def token_shift_bwd(
    grad: Array, x: Array, mix: Array, state: Array, *, seqs: Any = None, grad_state: Array | None = None
) -> Arrays:
    def step(grad: Array, later: Array, previous: Array, x: Array, mix: Array) -> Arrays:
        return (1 - mix) * grad, mix * grad + later, (x - previous) * grad

    return _scan_bwd((_shift, step), state, seqs, grad_state, grad, x, mix)


def channel_mix(r: Array, v: Array, x: Array, state: Array, *, seqs: Any = None) -> Pair:
    return _scan(lambda _, r, v, x: (sigmoid(r) * v, x), state, seqs, r, v, x)


def _merged(entry: Array, past: Array, now: Array, v: Array) -> Arrays:
    """Version 4's entry with `v` added, and the weights of the two."""
    peak = np.maximum(past, now)
    old, new = np.exp(past - peak), np.exp(now - peak)
    return np.stack([old * entry[0] + new * v, old * entry[1] + new, peak]), old, new


def _v4(entry: Array, r: Array, k: Array, v: Array, w: Array, u: Array) -> Pair:
    num, den, _ = _merged(entry, entry[2], u + k, v)[0]
    return sigmoid(r) * num / den, _merged(entry, entry[2] + w, k, v)[0]


def time_mix_v4(
    r: Array, k: Array, v: Array, log_decay: Array, first: Array, state: Array, *, seqs: Any = None,
    return_state: bool = False,
) -> Pair:  # fmt: skip
    return _scan(_v4, state, seqs, r, k, v, log_decay, first)


def time_mix_v4_bwd(
    grad: Array, r: Array, k: Array, v: Array, log_decay: Array, first: Array, state: Array, *, seqs: Any = None
) -> tuple[Array | None, ...]:
    """The results do not depend on the peaks, which are therefore taken as constants."""

    def step(grad: Array, later: Array, entry: Array, r: Array, k: Array, v: Array, w: Array, u: Array) -> Arrays:
        (num, den, _), past, now = _merged(entry, entry[2], u + k, v)
        _, old, new = _merged(entry, entry[2] + w, k, v)
        mean, share = num / den, grad * sigmoid(r) / den
        d_entry = old * later + past * share * np.stack([np.ones_like(mean), -mean, np.zeros_like(mean)])
        d_u, d_w = share * now * (v - mean), old * (later[0] * entry[0] + later[1] * entry[1])
        d_k, d_v = d_u + new * (later[0] * v + later[1]), share * now + new * later[0]
        return d_entry, grad * mean * sigmoid(r) * sigmoid(-r), d_k, d_v, d_w, d_u

    return *_scan_bwd((_v4, step), state, seqs, None, grad, r, k, v, log_decay, first)[:-1], None


def _outer(keys: Array, values: Array) -> Array:
    return keys[..., None] * values[:, None]


def _over_keys(keys: Array, matrices: Array) -> Array:
    return (keys[..., None] * matrices).sum(1)


def _over_values(matrices: Array, values: Array) -> Array:
    return (matrices * values[:, None]).sum(2)


def _v6(entry: Array, r: Array, k: Array, v: Array, w: Array, u: Array) -> Pair:
    return _over_keys(r, entry + _outer(u * k, v)), np.exp(w)[..., None] * entry + _outer(k, v)


def time_mix_v6(
    r: Array, k: Array, v: Array, log_decay: Array, first: Array, state: Array, *, seqs: Any = None,
    return_state: bool = False,
) -> Pair:  # fmt: skip
    return _scan(_v6, state, seqs, r, k, v, log_decay, first)


def time_mix_v6_bwd(
    grad: Array, r: Array, k: Array, v: Array, log_decay: Array, first: Array, state: Array, *, seqs: Any = None,
    grad_state: Array | None = None,
) -> Arrays:  # fmt: skip
    def step(grad: Array, later: Array, entry: Array, r: Array, k: Array, v: Array, w: Array, u: Array) -> Arrays:
        d_added, decay = later + _outer(u * r, grad), np.exp(w)
        d_r, d_u = _over_values(entry + _outer(u * k, v), grad), _over_values(_outer(r * k, v), grad)
        d_entry, d_w = decay[..., None] * later + _outer(r, grad), decay * (later * entry).sum(2)
        return d_entry, d_r, _over_values(d_added, v), _over_keys(k, d_added), d_w, d_u

    return _scan_bwd((_v6, step), state, seqs, grad_state, grad, r, k, v, log_decay, first)


time_mix_v5, time_mix_v5_bwd = time_mix_v6, time_mix_v6_bwd


def _v7(entry: Array, r: Array, k: Array, v: Array, w: Array, a: Array, b: Array) -> Pair:
    entry = np.exp(w)[..., None] * entry + _outer(b, _over_keys(a, entry)) + _outer(k, v)
    return _over_keys(r, entry), entry


def time_mix_v7(
    r: Array, k: Array, v: Array, log_decay: Array, a: Array, b: Array, state: Array, *, seqs: Any = None,
    return_state: bool = False,
) -> Pair:  # fmt: skip
    return _scan(_v7, state, seqs, r, k, v, log_decay, a, b)


def time_mix_v7_bwd(
    grad: Array, r: Array, k: Array, v: Array, log_decay: Array, a: Array, b: Array, state: Array, *, seqs: Any = None,
    grad_state: Array | None = None,
) -> Arrays:  # fmt: skip
    def step(grad: Array, later: Array, entry: Array, *token: Array) -> Arrays:
        r, k, v, w, a, b = token
        total, decay = later + _outer(r, grad), np.exp(w)
        z, d_z = _over_keys(a, entry), _over_keys(b, total)
        d_entry, d_w = decay[..., None] * total + _outer(a, d_z), decay * (total * entry).sum(2)
        d_r, d_a, d_b = _over_values(_v7(entry, *token)[1], grad), _over_values(entry, d_z), _over_values(total, z)
        return d_entry, d_r, _over_values(total, v), _over_keys(k, total), d_w, d_a, d_b

    return _scan_bwd((_v7, step), state, seqs, grad_state, grad, r, k, v, log_decay, a, b)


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
