"""RWKV's time mixes and their gradients. Version 4 gives a thread one channel.

The others run in the template of heads. Their backward pass scans `state_` and `d_state_` there, and then has the
template of chunks call `terms_` and `gradients_`.
"""

from typing import Any

from numba import cuda

from nkern.cuda.kernels.activation import sigmoid
from nkern.cuda.params.layout import Matrix, Place
from nkern.cuda.params.scan import CHUNK, Dots, Head, SequenceWork, Share
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.layout import at, divided, single
from nkern.cuda.primitives.maths import exp
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.threads import block_index, thread_index
from nkern.cuda.primitives.tile import clamp_min, filled, static_map, static_reduce
from nkern.cuda.templates.heads import over_keys
from nkern.cuda.templates.scheduler import selected
from nkern.cuda.templates.sequences import ending, first_chunk, sequence_work

Step = tuple[tuple[Tile, ...], Tile]
Terms = tuple[Tile, tuple[Tile, ...], tuple[Tile, ...]]


@cuda.jit(device=True, forceinline=True)
def time_mix_v4(batch: SequenceWork, steps: Any, inputs: Any, constant: Any, state: Matrix, y: Matrix) -> None:
    """`inputs` are r, k and v, and `constant` the decay and the first token's bonus."""
    number = block_index() * batch.threads + thread_index()
    if number >= batch.count:
        return
    work = sequence_work(batch, number)
    channel, own, inputs_here = single(work.head), selected(state, work), static_map(ending, inputs, (work.stop,))
    w, u = static_map(_read, constant, (0, channel))
    sums = _sums(own, 0, channel)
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
def _sums(matrix: Matrix, row: int, channel: Place) -> tuple[Tile, Tile, Tile]:
    return _read(matrix, row, channel), _read(matrix, row + 1, channel), _read(matrix, row + 2, channel)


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
    old, new, peak = _weights(past, now)
    return old * sums[0] + new * v, old * sums[1] + new, peak


@cuda.jit(device=True, forceinline=True)
def _weights(past: Tile, now: Tile) -> tuple[Tile, Tile, Tile]:
    peak = clamp_min(now, past)
    return exp(past - peak), exp(now - peak), peak


@cuda.jit(device=True, forceinline=True)
def time_mix_v4_bwd(
    batch: SequenceWork, steps: Any, inputs: Any, constant: Any, state: Matrix, checkpoints: Matrix, outputs: Any
) -> None:
    """`inputs` are k, v, r and the gradient of y, and each output is a Share. There is a checkpoint for each chunk."""
    number = block_index() * batch.threads + thread_index()
    if number >= batch.count:
        return
    work = sequence_work(batch, number)
    channel, inputs_here = single(work.head), static_map(ending, inputs, (work.stop,))
    w, u = static_map(_read, constant, (0, channel))
    sums = _sums(selected(state, work), 0, channel)
    row = 3 * first_chunk(batch, batch.table, divided(number, batch.parts)[0], CHUNK)
    for first in range(work.start, work.stop, CHUNK):
        for i in range(3):
            store(at(checkpoints, single(row + i), channel), sums[i])
        tokens = static_map(_token, steps, (first, inputs_here[:2], channel))
        sums, row = static_reduce(_advanced, tokens, (sums, CHUNK), (w,))[0], row + 3
    later = filled(w, 0.0), filled(w, 0.0)
    for first in range(work.start + (work.stop - work.start - 1 & -CHUNK), work.start - 1, -CHUNK):
        row -= 3
        chunk = static_map(_token, steps, (first, inputs_here, channel)), _sums(checkpoints, row, channel)
        later = static_reduce(_step_v4_bwd, steps[::-1], later, (chunk, w, u, outputs, channel, work.stop))


@cuda.jit(device=True, forceinline=True)
def _advanced(token: Any, state: Any, w: Tile) -> Any:
    """The sums after this token, if any of those that are wanted are left."""
    (sums, left), (k, v) = state, token[1][:2]
    return _merged(sums, sums[2] + w, k, v) if left > 0 else sums, left - 1


@cuda.jit(device=True, forceinline=True)
def _step_v4_bwd(step: int, later: Any, chunk: Any, w: Tile, u: Tile, outputs: Any, channel: Place, stop: int) -> Any:
    """`later` has the gradients of the next `num` and `den`. The peaks cancel from y, so they count as constants."""
    (tokens, checkpoint), (d_num, d_den) = chunk, later
    num, den, p = static_reduce(_advanced, tokens, (checkpoint, step), (w,))[0]  # The compiler shares these.
    row, (k, v, r, grad) = tokens[step]
    (past, now, _), (old, new, _) = _weights(p, u + k), _weights(p + w, k)
    total, gate = past * den + now, sigmoid(r)
    mean, share = (past * num + now * v) / total, grad * gate / total
    d_u = share * now * past * (den * v - num) / total
    d_k, d_v = d_u + new * (d_num * v + d_den), share * now + new * d_num
    results = grad * mean * gate * sigmoid(-r), d_k, d_v, old * (d_num * num + d_den * den), d_u
    static_map(_write, outputs, (results, row, channel, stop))
    return old * d_num + past * share, old * d_den - past * share * mean


@cuda.jit(device=True, forceinline=True)
def _write(output: Share, results: Any, row: int, channel: Place, stop: int) -> None:
    store(at(ending(output.matrix, stop), single(row), channel), results[output.number])


@cuda.jit(device=True, forceinline=True)
def time_mix_v6(head: Head, state: Tile, v: Tile, r: Tile, k: Tile, decay: Tile, first: Tile) -> Step:
    added = k * v
    return (over_keys(head, r * (first * added + state)),), decay * state + added


@cuda.jit(device=True, forceinline=True)
def state_v6(head: Head, state: Tile, v: Tile, k: Tile, decay: Tile) -> Step:
    return (), decay * state + k * v


@cuda.jit(device=True, forceinline=True)
def transition_v6(head: Head, state: Tile, decay: Tile) -> Step:
    return (), decay * state


@cuda.jit(device=True, forceinline=True)
def d_state_v6(head: Head, d_state: Tile, grad: Tile, r: Tile, k: Tile, decay: Tile, first: Tile) -> Step:
    """Gives `d_v`."""
    return time_mix_v6(head, d_state, grad, k, r, decay, first)


@cuda.jit(device=True, forceinline=True)
def terms_v6(r: Tile, k: Tile, decay: Tile, first: Tile) -> Terms:
    """Of `v`, and of `grad`."""
    return decay, (k,), (r,)


@cuda.jit(device=True, forceinline=True)
def gradients_v6(dots: Dots, r: Tile, k: Tile, decay: Tile, first: Tile) -> tuple[Tile, ...]:
    now = dots.now[0]
    return dots.past[0] + first * k * now, dots.future[0] + first * r * now, decay * dots.both, r * k * now


@cuda.jit(device=True, forceinline=True)
def time_mix_v7(head: Head, state: Tile, v: Tile, r: Tile, k: Tile, decay: Tile, a: Tile, b: Tile) -> Step:
    _, state = state_v7(head, state, v, k, decay, a, b)
    return (over_keys(head, r * state),), state


@cuda.jit(device=True, forceinline=True)
def state_v7(head: Head, state: Tile, v: Tile, k: Tile, decay: Tile, a: Tile, b: Tile) -> Step:
    z = over_keys(head, a * state)
    return (z,), b * z + (decay * state + k * v)


@cuda.jit(device=True, forceinline=True)
def transition_v7(head: Head, state: Tile, decay: Tile, a: Tile, b: Tile) -> Step:
    return (), b * over_keys(head, a * state) + decay * state


@cuda.jit(device=True, forceinline=True)
def d_state_v7(head: Head, d_state: Tile, grad: Tile, r: Tile, k: Tile, decay: Tile, a: Tile, b: Tile) -> Step:
    """Gives `d_v` and `d_z`."""
    d_state = r * grad + d_state
    d_z = over_keys(head, b * d_state)
    return (over_keys(head, k * d_state), d_z), a * d_z + decay * d_state


@cuda.jit(device=True, forceinline=True)
def terms_v7(r: Tile, k: Tile, decay: Tile, a: Tile, b: Tile) -> Terms:
    """Of `v` and `z`, and of `grad` and `d_z`."""
    return decay, (k, b), (decay * r, a)


@cuda.jit(device=True, forceinline=True)
def gradients_v7(dots: Dots, r: Tile, k: Tile, decay: Tile, a: Tile, b: Tile) -> tuple[Tile, ...]:
    (past, d_a), (future_v, future_z), (now_v, now_z) = dots.past, dots.future, dots.now
    d_r, d_log_decay = decay * past + k * now_v + b * now_z, decay * (dots.both + r * past)
    return d_r, future_v + r * now_v, d_log_decay, d_a, future_z + r * now_z


@cuda.jit(device=True, forceinline=True)
def factor(log_decay: Tile) -> Tile:
    return exp(log_decay)
