"""RMS and layer norm, and their gradients. A store follows the last load of that element, so they can run in place."""

from numba import njit

from nkern.cpu.params.rows import Line, Row, Vector
from nkern.cpu.primitives.maths import norm_scale
from nkern.cpu.primitives.memory import load, load_or, prefetch, rounded, store
from nkern.cpu.primitives.totals import new_total
from nkern.cpu.primitives.vector import INLINE, clamp_min
from nkern.cpu.templates.reductions import accumulate, columns, inside, row_mean, row_sum

Maybe = Line | None


@njit(**INLINE)
def _summed(j: int, x: Line, residual: Maybe) -> Vector:
    if residual is None:
        return load(x, j)
    return rounded(load(x, j) + load(residual, j), residual)


@njit(**INLINE)
def _first_read(j: int, x: Line, residual: Maybe, pre_norm: Maybe) -> Vector:
    v = _summed(j, x, residual)
    store(pre_norm, j, v)
    return v


@njit(**INLINE)
def _read_again(j: int, x: Line, residual: Maybe, pre_norm: Maybe) -> Vector:
    if pre_norm is None:
        return _summed(j, x, residual)
    return load(pre_norm, j)


@njit(**INLINE)
def _rough_mean(row: Row, x: Line, residual: Maybe, pre_norm: Maybe) -> Vector:
    """The mean, but for its rounding: a large one is off by a `mean_residual` that the next pass measures."""
    total = new_total(row)
    for j in columns(row):
        total += inside(row, j, _first_read(j, x, residual, pre_norm), 0.0)
    return row_mean(row, 0, 0, total)


@njit(**INLINE)
def rms_norm(
    row: Row, x: Line, residual: Maybe, weight: Maybe, y: Maybe, pre_norm: Maybe, eps: Vector, weight_offset: Vector
) -> None:
    squares = new_total(row)
    for j in columns(row):
        v = inside(row, j, _first_read(j, x, residual, pre_norm), 0.0)
        squares += v * v
    scale = norm_scale(row_mean(row, 0, 0, squares) + eps)
    for j in columns(row):
        prefetch(x, j)
        prefetch(residual, j)
        v = _read_again(j, x, residual, pre_norm)
        store(y, j, v * scale * (load_or(weight, j, 1.0) + weight_offset))


@njit(**INLINE)
def layer_norm(
    row: Row, x: Line, residual: Maybe, weight: Maybe, bias: Maybe, y: Maybe, pre_norm: Maybe, eps: Vector
) -> None:
    mean = _rough_mean(row, x, residual, pre_norm)
    offsets = squares = new_total(row)
    for j in columns(row):
        prefetch(x, j)
        centred = inside(row, j, _read_again(j, x, residual, pre_norm) - mean, 0.0)
        offsets += centred
        squares += centred * centred
    mean_residual = row_mean(row, 1, 0, offsets)
    scale = norm_scale(clamp_min(row_mean(row, 1, 1, squares) - mean_residual * mean_residual, 0.0) + eps)
    for j in columns(row):
        prefetch(residual, j)
        v = _read_again(j, x, residual, pre_norm)
        store(y, j, (v - mean - mean_residual) * scale * load_or(weight, j, 1.0) + load_or(bias, j, -0.0))


@njit(**INLINE)
def rms_norm_bwd(
    row: Row,
    grad: Line,
    x: Line,
    grad_pre_norm: Maybe,
    weight: Maybe,
    d_x: Maybe,
    d_weight: Maybe,
    eps: Vector,
    weight_offset: Vector,
) -> None:
    squares = products = new_total(row)
    for j in columns(row):
        v = inside(row, j, load(x, j), 0.0)
        squares += v * v
        products += inside(row, j, load(grad, j) * (load_or(weight, j, 1.0) + weight_offset) * v, 0.0)
    scale = norm_scale(row_mean(row, 0, 0, squares) + eps)
    mean_dy_xhat = row_mean(row, 0, 1, products) * scale
    for j in columns(row):
        prefetch(grad, j)
        prefetch(x, j)
        g, normed = load(grad, j), load(x, j) * scale
        weighted = g * (load_or(weight, j, 1.0) + weight_offset)
        store(d_x, j, (weighted - normed * mean_dy_xhat) * scale + load_or(grad_pre_norm, j, -0.0))
        accumulate(d_weight, j, g * normed)


@njit(**INLINE)
def layer_norm_bwd(
    row: Row,
    grad: Line,
    x: Line,
    grad_pre_norm: Maybe,
    weight: Maybe,
    d_x: Maybe,
    means: Maybe,
    drifts: Maybe,
    scales: Maybe,
    d_weight: Maybe,
    d_bias: Maybe,
    eps: Vector,
) -> None:
    mean = _rough_mean(row, x, None, None)
    offsets = squares = grads = products = new_total(row)
    for j in columns(row):
        centred = inside(row, j, load(x, j) - mean, 0.0)
        weighted = inside(row, j, load(grad, j) * load_or(weight, j, 1.0), 0.0)
        offsets += centred
        squares += centred * centred
        grads += weighted
        products += weighted * centred
    mean_residual, mean_dy = row_mean(row, 1, 0, offsets), row_mean(row, 1, 2, grads)
    scale = norm_scale(clamp_min(row_mean(row, 1, 1, squares) - mean_residual * mean_residual, 0.0) + eps)
    mean_dy_xhat = (row_mean(row, 1, 3, products) - mean_residual * mean_dy) * scale
    for j in columns(row):
        prefetch(grad, j)
        prefetch(x, j)
        g, normed = load(grad, j), (load(x, j) - mean - mean_residual) * scale
        weighted = g * load_or(weight, j, 1.0)
        store(d_x, j, (weighted - mean_dy - normed * mean_dy_xhat) * scale + load_or(grad_pre_norm, j, -0.0))
        accumulate(d_weight, j, g * normed)
        accumulate(d_bias, j, g)
    store(means, 0, mean)
    store(drifts, 0, mean_residual)
    store(scales, 0, scale)


@njit(**INLINE)
def channel_sums(
    row: Row, grad: Line, x: Line, means: Line, drifts: Line, scales: Line, d_weight: Maybe, d_bias: Maybe
) -> None:
    """Group norm's parameter gradients for one channel of one image."""
    products = grads = new_total(row)
    for j in columns(row):
        g = inside(row, j, load(grad, j), 0.0)
        products += g * inside(row, j, load(x, j) - load(means, j) - load(drifts, j), 0.0)
        grads += g
    store(d_weight, 0, row_sum(row, 0, 0, products) * load(scales, 0))
    store(d_bias, 0, row_sum(row, 0, 1, grads))
