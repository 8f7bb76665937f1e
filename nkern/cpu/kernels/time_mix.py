"""RWKV's time mixes, each on one head of one sequence, whose state stays in cache from token to token.

A Vector holds some columns of a matrix state. What multiplies its rows is first widened into scratch.
"""

from numba import njit

from nkern.cpu.kernels.activation import sigmoid
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.params.scan import Head
from nkern.cpu.primitives.maths import exp
from nkern.cpu.primitives.memory import fetch, load, prefetch, store
from nkern.cpu.primitives.vector import INLINE, clamp_min, filled, fma, lane_sum, where
from nkern.cpu.templates.sequences import down

R, K, DECAY, B, NEXT_A, Z = SCRATCH_ROWS = range(6)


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
def _columns(head: Head) -> range:
    return range(0, head.size, head.lanes)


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
    for offset in range(0, head.lanes * state.step, 64):
        fetch(head.following + (j * head.size + i * head.lanes) * state.step + offset)


@njit(**INLINE)
def _keep(head: Head, row: int, i: int, vector: Vector) -> None:
    store(down(head.vectors, row), i, vector)


@njit(**INLINE)
def _kept(head: Head, row: int, i: int) -> Vector:
    """Number `i` of a row of scratch, in every lane."""
    return load(down(head.numbers, row), i)
