"""The fused steps of `nkern.ops.recurrence.fused`. Stores come last, so that all loads can be in flight."""

import math

from numba import cuda

from nkern.cuda.kernels.activation import sigmoid, tanh
from nkern.cuda.params.views import Cursor, Row, Tile
from nkern.cuda.primitives.cursors import shifted
from nkern.cuda.primitives.maths import exp, norm_scale
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.reductions import row_means, row_sums
from nkern.cuda.primitives.tile import clamp_min
from nkern.cuda.templates.rows import inside

LEAST_LOG_DECAY = -math.exp(-0.5)
LEAST_SQUARES = 1e-24


@cuda.jit(device=True, forceinline=True)
def _get(stack: Cursor, index: int) -> Tile:
    return load(shifted(stack, index * stack.pitch))


@cuda.jit(device=True, forceinline=True)
def _put(stack: Cursor, first: Tile, second: Tile, third: Tile, fourth: Tile) -> None:
    store(stack, first)
    store(shifted(stack, stack.pitch), second)
    store(shifted(stack, 2 * stack.pitch), third)
    store(shifted(stack, 3 * stack.pitch), fourth)


@cuda.jit(device=True, forceinline=True)
def _share(adapted: Cursor, parameters: Cursor, index: int) -> Tile:
    x = _get(adapted, index) + _get(parameters, index)
    return sigmoid(x)


@cuda.jit(device=True, forceinline=True)
def negative_exp(x: Cursor, y: Cursor) -> None:
    store(y, -exp(load(x)))


@cuda.jit(device=True, forceinline=True)
def v7_activations(x: Cursor, y: Cursor) -> None:
    w, g = _get(x, 1), _get(x, 3)
    _put(y, _get(x, 0), tanh(w), _get(x, 2), sigmoid(g))


@cuda.jit(device=True, forceinline=True)
def v7_inputs(
    row: Row, rkv: Cursor, adapted: Cursor, first_v: Cursor, parameters: Cursor, kvab: Cursor, log_decay: Cursor
) -> None:
    k, v, rate = _get(rkv, 1), _get(rkv, 2), _share(adapted, parameters, 2)
    key, damped = k * _get(parameters, 3), k * (1 + (rate - 1) * _get(parameters, 4))
    mixed = v + (load(first_v) - v) * _share(adapted, parameters, 0)
    w = LEAST_LOG_DECAY * _share(adapted, parameters, 1)
    (squares,) = row_sums(row, 0, (key * key,))
    unit = key * norm_scale(clamp_min(squares, LEAST_SQUARES))
    _put(kvab, damped, mixed, -unit, unit * rate)
    store(log_decay, w)


@cuda.jit(device=True, forceinline=True)
def v7_output(
    row: Row, x: Cursor, r: Cursor, kvab: Cursor, gate: Cursor, parameters: Cursor, y: Cursor, eps: Tile
) -> None:
    read, v, g = load(x), _get(kvab, 1), load(gate)
    total, bonus = row_sums(row, 0, (read, load(r) * _get(kvab, 0) * _get(parameters, 2)))
    centred = inside(row, read - total * row.group.reciprocal, 0.0)
    (square,) = row_means(row, 1, (centred * centred,))
    store(y, (centred * norm_scale(square + eps) * _get(parameters, 0) + _get(parameters, 1) + bonus * v) * g)
