"""RMS and layer norm, and their gradients. A thread stores only where it has loaded, so a kernel can run in place."""

from numba import cuda

from nkern.cuda.params.views import Cursor, Row, Sum, Tile
from nkern.cuda.primitives.maths import norm_scale
from nkern.cuda.primitives.memory import load, load_or, rounded, store
from nkern.cuda.primitives.reductions import row_means, row_sums
from nkern.cuda.primitives.tile import clamp_min
from nkern.cuda.templates.rows import accumulated, inside, load_once, store_once

Maybe = Cursor | None


@cuda.jit(device=True, forceinline=True)
def _summed(x: Cursor, residual: Maybe) -> Tile:
    if residual is None:
        return load(x)
    return rounded(load(x) + load(residual), residual)


@cuda.jit(device=True, forceinline=True)
def rms_norm(
    row: Row, x: Cursor, residual: Maybe, weight: Maybe, y: Maybe, pre_norm: Maybe, eps: Tile, weight_offset: Tile
) -> None:
    v = _summed(x, residual)
    (square,) = row_means(row, 0, (v * v,))
    store(y, v * norm_scale(square + eps) * (load_or(weight, 1.0) + weight_offset))
    store(pre_norm, v)


@cuda.jit(device=True, forceinline=True)
def layer_norm(
    row: Row, x: Cursor, residual: Maybe, weight: Maybe, bias: Maybe, y: Maybe, pre_norm: Maybe, eps: Tile
) -> None:
    v = _summed(x, residual)
    (mean,) = row_means(row, 0, (v,))  # But for its rounding: a large one is off by a residual, measured next.
    centred = inside(row, v - mean, 0.0)
    mean_residual, square = row_means(row, 1, (centred, centred * centred))
    scale = norm_scale(clamp_min(square - mean_residual * mean_residual, 0.0) + eps)
    store(y, (centred - mean_residual) * scale * load_or(weight, 1.0) + load_or(bias, -0.0))
    store(pre_norm, v)


@cuda.jit(device=True, forceinline=True)
def rms_norm_bwd(
    row: Row, grad: Cursor, x: Cursor, grad_pre_norm: Maybe, weight: Maybe, d_x: Maybe, d_weight: Sum | None,
    eps: Tile, weight_offset: Tile,
) -> tuple[Sum | None]:  # fmt: skip
    g, v = load(grad), load(x)
    weighted = g * (load_or(weight, 1.0) + weight_offset)
    square, product = row_means(row, 0, (v * v, weighted * v))
    scale = norm_scale(square + eps)
    normed, mean_dy_xhat = v * scale, product * scale
    store(d_x, (weighted - normed * mean_dy_xhat) * scale + load_or(grad_pre_norm, -0.0))
    return (accumulated(row, d_weight, g * normed),)


@cuda.jit(device=True, forceinline=True)
def layer_norm_bwd(
    row: Row, grad: Cursor, x: Cursor, grad_pre_norm: Maybe, weight: Maybe, d_x: Maybe,
    means: Maybe, drifts: Maybe, scales: Maybe, d_weight: Sum | None, d_bias: Sum | None, eps: Tile,
) -> tuple[Sum | None, Sum | None]:  # fmt: skip
    g, v = load(grad), load(x)
    weighted = g * load_or(weight, 1.0)
    (mean,) = row_means(row, 0, (v,))
    centred = inside(row, v - mean, 0.0)
    mean_residual, square, mean_dy, product = row_means(
        row, 1, (centred, centred * centred, weighted, weighted * centred)
    )
    scale = norm_scale(clamp_min(square - mean_residual * mean_residual, 0.0) + eps)
    normed, mean_dy_xhat = (centred - mean_residual) * scale, (product - mean_residual * mean_dy) * scale
    store(d_x, (weighted - mean_dy - normed * mean_dy_xhat) * scale + load_or(grad_pre_norm, -0.0))
    store_once(row, means, mean)
    store_once(row, drifts, mean_residual)
    store_once(row, scales, scale)
    return accumulated(row, d_weight, g * normed), accumulated(row, d_bias, g)


@cuda.jit(device=True, forceinline=True)
def channel_sums(
    row: Row, grad: Cursor, x: Cursor, means: Cursor, drifts: Cursor, scales: Cursor, d_weight: Maybe, d_bias: Maybe
) -> None:
    """Group norm's parameter gradients for one channel of one image."""
    g, v, scale = load(grad), load(x), load_once(row, scales, 1.0)
    products, grads = row_sums(row, 0, (g * (v - load_once(row, means, 0.0) - load_once(row, drifts, 0.0)), g))
    store_once(row, d_weight, products * scale)
    store_once(row, d_bias, grads)
