"""RWKV's time mixes. Version 4 gives a thread one channel; the others run in the template of heads."""

from typing import Any

from numba import cuda

from nkern.cuda.kernels.activation import sigmoid
from nkern.cuda.params.layout import Matrix, Place
from nkern.cuda.params.scan import CHUNK, Head, SequenceWork
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.layout import at, single
from nkern.cuda.primitives.maths import exp
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.threads import block_index, thread_index
from nkern.cuda.primitives.tile import clamp_min, static_map, static_reduce
from nkern.cuda.templates.heads import over_keys
from nkern.cuda.templates.scheduler import selected
from nkern.cuda.templates.sequences import ending, sequence_work


@cuda.jit(device=True, forceinline=True)
def time_mix_v4(batch: SequenceWork, steps: Any, inputs: Any, constant: Any, state: Matrix, y: Matrix) -> None:
    """`inputs` are r, k and v, and `constant` the decay and the first token's bonus."""
    number = block_index() * batch.threads + thread_index()
    if number >= batch.count:
        return
    work = sequence_work(batch, number)
    channel, own, inputs_here = single(work.head), selected(state, work), static_map(ending, inputs, (work.stop,))
    w, u = static_map(_read, constant, (0, channel))
    sums = _read(own, 0, channel), _read(own, 1, channel), _read(own, 2, channel)
    for first in range(work.start, work.stop, CHUNK):
        sums = static_reduce(
            _step_v4, static_map(_token, steps, (first, inputs_here, channel)), sums, (w, u, y, channel, work.stop)
        )
    for row in range(3):
        store(at(own, single(row), channel), sums[row])


@cuda.jit(device=True, forceinline=True)
def _read(matrix: Matrix, row: int, channel: Place) -> Tile:
    return load(at(matrix, single(row), channel))


@cuda.jit(device=True, forceinline=True)
def _token(step: int, first: int, inputs: Any, channel: Place) -> Any:
    return first + step, static_map(_read, inputs, (first + step, channel))


@cuda.jit(device=True, forceinline=True)
def _step_v4(token: Any, sums: Any, w: Tile, u: Tile, y: Matrix, channel: Place, stop: int) -> Any:
    row, (r, k, v) = token
    if row >= stop:
        return sums
    num, den, _ = _merged(sums, sums[2], u + k, v)
    store(at(y, single(row), channel), sigmoid(r) * num / den)
    return _merged(sums, sums[2] + w, k, v)


@cuda.jit(device=True, forceinline=True)
def _merged(sums: Any, past: Tile, now: Tile, v: Tile) -> tuple[Tile, Tile, Tile]:
    peak = clamp_min(now, past)
    old, new = exp(past - peak), exp(now - peak)
    return old * sums[0] + new * v, old * sums[1] + new, peak


@cuda.jit(device=True, forceinline=True)
def time_mix_v6(head: Head, state: Tile, v: Tile, r: Tile, k: Tile, decay: Tile, first: Tile) -> tuple[Tile, Tile]:
    added = k * v
    return over_keys(head, r * (first * added + state)), decay * state + added


@cuda.jit(device=True, forceinline=True)
def time_mix_v7(head: Head, state: Tile, v: Tile, r: Tile, k: Tile, decay: Tile, a: Tile, b: Tile) -> tuple[Tile, Tile]:
    state = b * over_keys(head, a * state) + (decay * state + k * v)
    return over_keys(head, r * state), state


@cuda.jit(device=True, forceinline=True)
def factor(log_decay: Tile) -> Tile:
    return exp(log_decay)
