"""RWKV's time mixes, each on one head of one sequence, whose state stays in cache from token to token.

A Vector holds some columns of a matrix state. What multiplies its rows is first widened into scratch.
The gradients run in the template of replays, which calls `state_` and `gradients_` on tokens that are in scratch.
"""

from typing import Any

from numba import njit

from nkern.cpu.kernels.activation import sigmoid, sigmoid_grad
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.params.scan import Head, Replayed
from nkern.cpu.primitives.maths import exp
from nkern.cpu.primitives.memory import LINE_BYTES, fetch, load, prefetch, reals_at, store
from nkern.cpu.primitives.registers import lane_sums
from nkern.cpu.primitives.vector import INLINE, clamp_min, filled, fma, lane_sum, static_map, where
from nkern.cpu.templates.sequences import down

R, K, DECAY, B, NEXT_A, Z = SCRATCH_ROWS = range(6)

Rows = tuple[Line, ...]


@njit(**INLINE)
def time_mix_v4(head: Head, state: Line, r: Line, k: Line, v: Line, w: Line, u: Line, y: Line) -> None:
    for t in range(head.length):
        for j in _columns(head):
            gate, key, value = _read(r, t, j), _read(k, t, j), _read(v, t, j)
            num, den, p = load(state, j), load(down(state, 1), j), load(down(state, 2), j)
            old, new = _weights(p, load(u, j) + key)
            store(down(y, t), j, sigmoid(gate) * ((old * num + new * value) / (old * den + new)))
            p += load(w, j)
            old, new = _weights(p, key)
            store(state, j, old * num + new * value)
            store(down(state, 1), j, old * den + new)
            store(down(state, 2), j, clamp_min(key, p))


@njit(**INLINE)
def state_v4(head: Replayed, token: Rows, before: Line, after: Line) -> None:
    k, v, w = token[1:4]
    for j in _columns(head):
        num, den, p, key = load(before, j), load(down(before, 1), j), load(down(before, 2), j) + load(w, j), load(k, j)
        old, new = _weights(p, key)
        store(after, j, old * num + new * load(v, j))
        store(down(after, 1), j, old * den + new)
        store(down(after, 2), j, clamp_min(key, p))


@njit(**INLINE)
def gradients_v4(head: Replayed, token: Rows, state: Line, d_state: Line, gradients: Rows) -> None:
    """`d_state` has the gradients of `num` and `den`. The peaks cancel from y, so they count as constants."""
    (r, k, v, w, u, grad), (d_r, d_k, d_v, d_w, d_u) = token[:6], gradients[:5]
    for j in _columns(head):
        num, den, p = load(state, j), load(down(state, 1), j), load(down(state, 2), j)
        key, value, d_num, d_den = load(k, j), load(v, j), load(d_state, j), load(down(d_state, 1), j)
        (past, now), (old, new) = _weights(p, load(u, j) + key), _weights(p + load(w, j), key)
        total = past * den + now
        mean, share = (past * num + now * value) / total, load(grad, j) * sigmoid(load(r, j)) / total
        bonus = share * now * past * (den * value - num) / total
        store(d_r, j, sigmoid_grad(load(r, j), load(grad, j) * mean))
        store(d_k, j, bonus + new * (d_num * value + d_den))
        store(d_v, j, share * now + new * d_num)
        store(d_w, j, old * (d_num * num + d_den * den))
        store(d_u, j, bonus)
        store(d_state, j, old * d_num + past * share)
        store(down(d_state, 1), j, old * d_den - past * share * mean)


@njit(**INLINE)
def _weights(past: Vector, now: Vector) -> tuple[Vector, Vector]:
    """The exponential of each, over that of the greater."""
    lesser = exp(-abs(past - now))
    return where(past > now, 1.0, lesser), where(now > past, 1.0, lesser)


@njit(**INLINE)
def time_mix_v6(head: Head, state: Line, r: Line, k: Line, v: Line, w: Line, u: Line, y: Line) -> None:
    for t in range(head.length):
        bonuses = _zeros(head)
        for i in _columns(head):
            receptance, key = _read(r, t, i), _read(k, t, i)
            bonuses += receptance * load(u, i) * key
            _keep(head, R, i, receptance)
            _keep(head, K, i, key)
            _keep(head, DECAY, i, exp(_read(w, t, i)))
        bonus = lane_sum(bonuses)
        for j in _columns(head):
            value = _read(v, t, j)
            total = bonus * value
            for i in range(head.size):
                _fetch_following(head, state, i, j)
                s = load(down(state, i), j)
                total = fma(_kept(head, R, i), s, total)
                store(down(state, i), j, fma(_kept(head, DECAY, i), s, _kept(head, K, i) * value))
            store(down(y, t), j, total)


@njit(**INLINE)
def state_v6(head: Replayed, token: Rows, before: Line, after: Line) -> None:
    _, k, v, w, _, _, decay, _, _ = token
    _exponentiate(head, w, decay)
    for j in _columns(head):
        value = load(v, j)
        for i in range(head.size):
            store(down(after, i), j, fma(_at(decay)[i], load(down(before, i), j), _at(k)[i] * value))


@njit(**INLINE)
def gradients_v6(head: Replayed, token: Rows, state: Line, d_state: Line, gradients: Rows) -> None:
    (r, k, v, _, u, grad, decay, bonus, _), (d_r, d_k, d_v, d_w, d_u) = token, gradients[:5]
    for i in _columns(head):
        store(bonus, i, load(u, i) * load(k, i))
    now, gain = _dot(head, v, grad), _dot(head, r, bonus)
    for j in _columns(head):
        store(d_v, j, gain * load(grad, j) + _over_keys(head, k, d_state, j))
    across, (states, d_states, values, grads) = _by_register(head, (state, d_state, v, grad))
    for i in range(head.size):
        past = future = both = filled(load(values, 0), 0.0)
        for j in range(*across):
            s, later, g = load(down(states, i), j), load(down(d_states, i), j), load(grads, j)
            past, future, both = fma(s, g, past), fma(later, load(values, j), future), fma(later, s, both)
            store(down(d_states, i), j, fma(_at(decay)[i], later, _at(r)[i] * g))
        _at(d_r)[i], _at(d_k)[i], _at(d_w)[i] = lane_sums((past, future, both))
    for i in _columns(head):
        store(d_r, i, load(d_r, i) + now * load(bonus, i))
        store(d_k, i, load(d_k, i) + now * load(u, i) * load(r, i))
        store(d_w, i, load(d_w, i) * load(decay, i))
        store(d_u, i, now * load(r, i) * load(k, i))


@njit(**INLINE)
def time_mix_v7(head: Head, state: Line, r: Line, k: Line, v: Line, w: Line, a: Line, b: Line, y: Line) -> None:
    """The pass that updates the state also sums the next token's `z`."""
    for i in _columns(head):
        _keep(head, NEXT_A, i, load(a, i))
    for j in _columns(head):
        z = _zeros(head)
        for i in range(head.size):
            z = fma(_kept(head, NEXT_A, i), load(down(state, i), j), z)
        _keep(head, Z, j, z)
    for t in range(head.length):
        for i in _columns(head):
            _keep(head, R, i, _read(r, t, i))
            _keep(head, K, i, _read(k, t, i))
            _keep(head, DECAY, i, exp(_read(w, t, i)))
            _keep(head, B, i, _read(b, t, i))
            _keep(head, NEXT_A, i, _read(a, min(t + 1, head.length - 1), i))
        for j in _columns(head):
            value, z = _read(v, t, j), load(down(head.vectors, Z), j)
            total = next_z = _zeros(head)
            for i in range(head.size):
                _fetch_following(head, state, i, j)
                added = fma(_kept(head, B, i), z, _kept(head, K, i) * value)
                s = fma(_kept(head, DECAY, i), load(down(state, i), j), added)
                store(down(state, i), j, s)
                total = fma(_kept(head, R, i), s, total)
                next_z = fma(_kept(head, NEXT_A, i), s, next_z)
            store(down(y, t), j, total)
            _keep(head, Z, j, next_z)


@njit(**INLINE)
def state_v7(head: Replayed, token: Rows, before: Line, after: Line) -> None:
    _, k, v, w, a, b, _, decay, z, _ = token
    _exponentiate(head, w, decay)
    for j in _columns(head):
        value, removed = load(v, j), _over_keys(head, a, before, j)
        store(z, j, removed)
        for i in range(head.size):
            added = fma(_at(b)[i], removed, _at(k)[i] * value)
            store(down(after, i), j, fma(_at(decay)[i], load(down(before, i), j), added))


@njit(**INLINE)
def gradients_v7(head: Replayed, token: Rows, state: Line, d_state: Line, gradients: Rows) -> None:
    (r, k, v, _, a, b, grad, decay, z, d_z), (d_r, d_k, d_v, d_w, d_a, d_b) = token, gradients[:6]
    for j in _columns(head):
        g = load(grad, j)
        by_k = by_b = filled(g, 0.0)
        for i in range(head.size):
            total = fma(_at(r)[i], g, load(down(d_state, i), j))
            by_k, by_b = fma(_at(k)[i], total, by_k), fma(_at(b)[i], total, by_b)
        store(d_v, j, by_k)
        store(d_z, j, by_b)
    across, (states, d_states, values, grads, zs, d_zs) = _by_register(head, (state, d_state, v, grad, z, d_z))
    for i in range(head.size):
        past_g = past_z = future_v = future_z = both = filled(load(values, 0), 0.0)
        receptance, factor, removal = _at(r)[i], _at(decay)[i], _at(a)[i]
        for j in range(*across):
            s, g, removed = load(down(states, i), j), load(grads, j), load(d_zs, j)
            total = fma(receptance, g, load(down(d_states, i), j))
            past_g, past_z, both = fma(s, g, past_g), fma(s, removed, past_z), fma(total, s, both)
            future_v, future_z = fma(total, load(values, j), future_v), fma(total, load(zs, j), future_z)
            store(down(d_states, i), j, fma(factor, total, removal * removed))
        sums = lane_sums((past_g, future_v, both, past_z, future_z))
        _at(d_r)[i], _at(d_k)[i], _at(d_w)[i], _at(d_a)[i], _at(d_b)[i] = sums
    now_v, now_z = _dot(head, v, grad), _dot(head, z, grad)
    for i in _columns(head):
        store(d_r, i, load(d_r, i) * load(decay, i) + now_v * load(k, i) + now_z * load(b, i))
        store(d_w, i, load(d_w, i) * load(decay, i))


@njit(**INLINE)
def _exponentiate(head: Replayed, log_decay: Line, decay: Line) -> None:
    for i in _columns(head):
        store(decay, i, exp(load(log_decay, i)))


@njit(**INLINE)
def _over_keys(head: Replayed, keys: Line, state: Line, j: int) -> Vector:
    """In two sums, as one would wait for itself."""
    total = other = filled(load(keys, 0), 0.0)
    for i in range(head.size):
        total, other = other, fma(_at(keys)[i], load(down(state, i), j), total)
    return total + other


@njit(**INLINE)
def _dot(head: Replayed, a: Line, b: Line) -> Any:
    total = filled(load(a, 0), 0.0)
    for j in _columns(head):
        total = fma(load(a, j), load(b, j), total)
    return lane_sum(total)


@njit(**INLINE)
def _at(row: Line) -> Any:
    """The numbers of a row of scratch, one at a time."""
    return reals_at(row.address, lane_sum(load(row, 0)))


@njit(**INLINE)
def _columns(head: Head | Replayed) -> range:
    return range(0, head.size, head.lanes)


@njit(**INLINE)
def _by_register(head: Replayed, lines: Rows) -> tuple[tuple[int, int, int], Rows]:
    """A range over a row of scratch, and those Lines, a register at a time. Sums across a row then end in one."""
    lanes, spec = head.register
    return (0, lines[0].pitch // lines[0].step, lanes), static_map(_with_spec, lines, (spec,))


@njit(**INLINE)
def _with_spec(line: Line, spec: Any) -> Line:
    return Line(
        line.address, line.jumps, line.step, line.repeat, line.extra_size, line.pitch, line.stop, spec, line.shift
    )


@njit(**INLINE)
def _zeros(head: Head) -> Vector:
    return filled(load(head.vectors, 0), 0.0)


@njit(**INLINE)
def _read(line: Line, t: int, j: int) -> Vector:
    """A head's tokens lie too far apart for the processor to foresee the next."""
    prefetch(down(line, t), j)
    return load(down(line, t), j)


@njit(**INLINE)
def _fetch_following(head: Head, state: Line, i: int, j: int) -> None:
    """In decoding each state comes from memory. A pass over this one fetches the next, in the order that it lies."""
    for offset in range(0, head.lanes * state.step, LINE_BYTES):
        fetch(head.following + (j * head.size + i * head.lanes) * state.step + offset)


@njit(**INLINE)
def _keep(head: Head, row: int, i: int, vector: Vector) -> None:
    store(down(head.vectors, row), i, vector)


@njit(**INLINE)
def _kept(head: Head, row: int, i: int) -> Vector:
    """Number `i` of a row of scratch, in every lane."""
    return load(down(head.numbers, row), i)
