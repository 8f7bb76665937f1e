"""Cross-entropy and its gradient. A thread stores only where it has loaded, so it can run in place."""

import math

from numba import cuda

from nkern.cuda.kernels.activation import tanh, tanh_grad
from nkern.cuda.params.views import Cursor, Row, Tile
from nkern.cuda.primitives.maths import exp, greater, log, plus
from nkern.cuda.primitives.memory import load, load_index, load_or, store, zeros
from nkern.cuda.primitives.reductions import row_mass
from nkern.cuda.primitives.tile import clamp_min, filled, number_at, positions, reduced, where
from nkern.cuda.templates.rows import inside, load_index_once, load_once, position_of, store_once


@cuda.jit(device=True, forceinline=True)
def count_label(labels: Cursor, counted: Cursor, ignore_index: int) -> None:
    store(counted, where(load_index(labels) == ignore_index, zeros(counted), 1.0))


@cuda.jit(device=True, forceinline=True)
def mean(total: Cursor, count: Cursor, y: Cursor) -> None:
    store(y, load(total) / load(count))


@cuda.jit(device=True, forceinline=True)
def rescale(x: Cursor, grad: Cursor, count: Cursor | None, y: Cursor) -> None:
    g = load(grad)
    store(y, load(x) * (g / clamp_min(filled(g, load_or(count, 1.0)), 1.0)))


@cuda.jit(device=True, forceinline=True)
def cross_entropy(
    row: Row,
    logits: Cursor,
    labels: Cursor,
    counted: Cursor,
    grad: Cursor | None,
    count: Cursor | None,
    loss: Cursor | None,
    d_logits: Cursor | None,
    smoothing: Tile,
    softcap: Tile | None,
    z_loss: Tile,
) -> None:
    x = load(logits)
    z = _capped(x, softcap)
    label, is_counted = load_index_once(row, labels), load_once(row, counted, 1.0) > 0
    weight = load_once(row, grad, 1.0) / load_once(row, count, 1.0)

    position, picked = position_of(row, label), filled(z_loss, 0.0)
    shares = reduced(plus, (z * row.group.reciprocal,))
    z = inside(row, z, -math.inf)
    if position >= 0:
        picked = number_at(z, position)
    own_peak = reduced(greater, (z,))
    masses = exp(z - where(own_peak == -math.inf, 0.0, own_peak))
    if grad is None:
        peak, mass, picked, level = row_mass(row, 0, (own_peak, masses, picked, shares))
    else:  # No loss is wanted then, so less has to pass among the threads.
        peak, mass = row_mass(row, 0, (own_peak, masses))
        level = peak
    mass = mass if 0 <= label < row.group.width else filled(mass, math.nan)
    log_mass = log(mass)
    lse = peak + log_mass
    gap = where(smoothing > 0, (1 - smoothing) * (peak - picked) + smoothing * (peak - level), peak - picked)
    store_once(row, loss, where(is_counted, gap + log_mass + z_loss * lse * lse, 0.0))

    share = weight * (1 + 2 * z_loss * lse) * exp(own_peak - peak) / mass
    d_z = masses * share - weight * smoothing * row.group.reciprocal
    if position >= 0:
        d_z = where(positions(z) == position, d_z - weight * (1 - smoothing), d_z)
    store(d_logits, where(is_counted, _capped_grad(x, d_z, softcap), 0.0))


@cuda.jit(device=True, forceinline=True)
def _capped(x: Tile, softcap: Tile | None) -> Tile:
    return x if softcap is None else where(x == -math.inf, x, softcap * tanh(x * (1 / softcap)))


@cuda.jit(device=True, forceinline=True)
def _capped_grad(x: Tile, g: Tile, softcap: Tile | None) -> Tile:
    return g if softcap is None else tanh_grad(x * (1 / softcap), g)
