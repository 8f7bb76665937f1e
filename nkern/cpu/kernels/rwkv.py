"""The fused steps of the RWKV models: see `nkern.ops.recurrence.fused`."""

import math

from numba import njit

from nkern.cpu.kernels.activation import sigmoid, tanh
from nkern.cpu.params.rows import Line, Row, Vector
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.maths import exp, norm_scale
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.totals import new_total
from nkern.cpu.primitives.vector import INLINE, clamp_min
from nkern.cpu.templates.reductions import columns, inside, row_mean, row_sum

LEAST_LOG_DECAY = -math.exp(-0.5)
LEAST_SQUARES = 1e-24


@njit(**INLINE)
def _get(stack: Line, index: int, j: int) -> Vector:
    return load(entry(stack, index, stack.stop), j)


@njit(**INLINE)
def _put(stack: Line, index: int, j: int, vector: Vector) -> None:
    store(entry(stack, index, stack.stop), j, vector)


@njit(**INLINE)
def _share(adapted: Line, parameters: Line, index: int, j: int) -> Vector:
    x = _get(adapted, index, j) + _get(parameters, index, j)
    return sigmoid(x)


@njit(**INLINE)
def negative_exp(j: int, x: Line, y: Line) -> None:
    store(y, j, -exp(load(x, j)))


@njit(**INLINE)
def v7_activations(j: int, x: Line, y: Line) -> None:
    w, g = _get(x, 1, j), _get(x, 3, j)
    _put(y, 0, j, _get(x, 0, j))
    _put(y, 1, j, tanh(w))
    _put(y, 2, j, _get(x, 2, j))
    _put(y, 3, j, sigmoid(g))


@njit(**INLINE)
def v7_inputs(row: Row, rkv: Line, adapted: Line, first_v: Line, parameters: Line, kvab: Line, log_decay: Line) -> None:
    squares = new_total(row)
    for j in columns(row):
        key = inside(row, j, _get(rkv, 1, j) * _get(parameters, 3, j), 0.0)
        squares += key * key
    scale = norm_scale(clamp_min(row_sum(row, 0, 0, squares), LEAST_SQUARES))
    for j in columns(row):
        k, v, rate = _get(rkv, 1, j), _get(rkv, 2, j), _share(adapted, parameters, 2, j)
        unit = k * _get(parameters, 3, j) * scale
        _put(kvab, 0, j, k * (1 + (rate - 1) * _get(parameters, 4, j)))
        _put(kvab, 1, j, v + (load(first_v, j) - v) * _share(adapted, parameters, 0, j))
        _put(kvab, 2, j, -unit)
        _put(kvab, 3, j, unit * rate)
        store(log_decay, j, LEAST_LOG_DECAY * _share(adapted, parameters, 1, j))


@njit(**INLINE)
def v7_output(row: Row, x: Line, r: Line, kvab: Line, gate: Line, parameters: Line, y: Line, eps: Vector) -> None:
    total = products = squares = new_total(row)
    for j in columns(row):
        total += inside(row, j, load(x, j), 0.0)
        products += inside(row, j, load(r, j) * _get(kvab, 0, j) * _get(parameters, 2, j), 0.0)
    mean, bonus = row_mean(row, 0, 0, total), row_sum(row, 0, 1, products)
    for j in columns(row):
        centred = inside(row, j, load(x, j) - mean, 0.0)
        squares += centred * centred
    scale = norm_scale(row_mean(row, 1, 0, squares) + eps)
    for j in columns(row):
        normed = (load(x, j) - mean) * scale * _get(parameters, 0, j) + _get(parameters, 1, j)
        store(y, j, (normed + bonus * _get(kvab, 1, j)) * load(gate, j))
