"""How warps multiply a stage with `mma.sync`. The weight is the left operand, so that few rows waste little.

Decoding a weight in full takes three to five instructions, which memory outruns. So with few rows the codes are
multiplied as they are, and the scales are applied to what there is less of: the sums, or `x`.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Place
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.quantized import PIECE, Plane, WarpTiling, Weights
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.codes import in_code_order, like_codes, load_codes
from nkern.cuda.primitives.layout import located, placed
from nkern.cuda.primitives.maths import plus
from nkern.cuda.primitives.memory import load
from nkern.cuda.primitives.mma import blank, mma, paired, unpaired
from nkern.cuda.primitives.reductions import across_warp
from nkern.cuda.primitives.threads import shfl_xor, thread_index
from nkern.cuda.primitives.tile import (
    as_row,
    as_tile,
    cut,
    filled,
    positions,
    rows_like,
    static_map,
    static_reduce,
    where,
    with_vec,
)
from nkern.cuda.templates.dequant import load_by_column, moved_plane, moved_weights, multiplied_out, stored_factors

State = tuple[Tile, tuple[Tile, Tile, Tile]]
"""The sums; and for int8, those of each of the thread's rows of `x` times `mx`, 1 and `rx`."""


@cuda.jit(device=True, forceinline=True)
def start_sums(tiling: WarpTiling) -> State:
    zeros = blank(tiling.row_sums)
    return blank(tiling.sums), (zeros, zeros, zeros)


@cuda.jit(device=True, forceinline=True)
def multiply_stage(state: State, tiling: WarpTiling, staged: Weights, row_factors: Any, memory: int) -> State:
    stage = moved_plane(tiling.x, memory), moved_weights(staged, memory), row_factors
    return static_reduce(_piece, tiling.pieces, state, (tiling, stage))


@cuda.jit(device=True, forceinline=True)
def _piece(skipped: int, state: State, tiling: WarpTiling, stage: tuple[Plane, Weights, Any]) -> State:
    (x, weights, row_factors), k = stage, Place(placed(tiling.ks, 0).first, as_tile(skipped))
    fragments = load(located(x, placed(tiling.rows, 0), k))
    return tiling.accumulate(state, fragments, weights, row_factors, placed(tiling.columns, 0), k, tiling)


@cuda.jit(device=True, forceinline=True)
def scaling_weights(state: State, x: Tile, weights: Weights, row_factors: Any, n: Place, k: Place, _: Any) -> State:
    return mma(state[0], weights.decoder(weights, row_factors, n, k), x), state[1]


@cuda.jit(device=True, forceinline=True)
def scaling_sums(state: State, x: Tile, weights: Weights, _: Any, n: Place, k: Place, tiling: WarpTiling) -> State:
    (low, high), spec = static_map(located, weights.planes, (n, k)), weights.coding.spec
    given = load_codes(low, high, k.first, spec, tiling.kind), in_code_order(x, spec), weights, n, k, tiling
    return static_reduce(_block, tiling.blocks, state[0], given), state[1]


@cuda.jit(device=True, forceinline=True)
def _block(
    skipped: int, sums: Tile, codes: Tile, x: Tile, weights: Weights, n: Place, k: Place, tiling: WarpTiling
) -> Tile:
    """Where a piece has two blocks, the threads that hold the other one multiply it by zeros."""
    length, within = PIECE // len(tiling.blocks), k.first % PIECE
    x = where(as_tile(within // length) == skipped // length, x, filled(x, 0))
    scale, offset = multiplied_out(weights, stored_factors(weights, n, Place(k.first - within, k.steps + skipped)))
    centring = filled(cut(sums, 2)[0], 0)
    if tiling.origin:
        centring = mma(centring, like_codes(tiling.centre, tiling.kind), x)
    start = rows_like(filled(blank(tiling.sums_by_16), as_row(centring)), sums)
    return _with_offset(sums + scale * mma(start, codes, x), weights.factors[2], offset, centring, tiling.origin)


@cuda.jit(device=True, forceinline=True)
def _with_offset(sums: Tile, offsets: Plane | None, offset: Tile, centring: Tile, origin: int) -> Tile:
    if offsets is None:
        return sums
    return sums + offset * (cut(centring, 1)[0] * (-1 / origin))


@cuda.jit(device=True, forceinline=True)
def settle(state: State, tiling: WarpTiling, row_factors: Any) -> Tile:
    return state[0] * tiling.gain


@cuda.jit(device=True, forceinline=True)
def scaling_x(state: State, x: Tile, weights: Weights, _: Any, n: Place, k: Place, tiling: WarpTiling) -> State:
    """For int8. `x * rx` goes in two parts, which between them have the bits that one would lose."""
    sums, (by_mx, by_one, by_rx) = state
    codes = load_codes(located(weights.planes[0], n, k), None, k.first, weights.coding.spec, tiling.kind)
    mx, rx = load_by_column(weights.planes[1], k), load_by_column(weights.planes[2], k)
    upper = paired(x * rx, tiling.kind)
    sums = mma(mma(sums, codes, upper), codes, paired(x * rx - unpaired(upper), tiling.kind))
    return sums, (mma(by_mx, mx, x), mma(by_one, filled(mx, 1), x), mma(by_rx, rx, x))


@cuda.jit(device=True, forceinline=True)
def settle_int8(state: State, tiling: WarpTiling, row_factors: Any) -> Tile:
    (my, ry), (by_mx, by_one, by_rx) = row_factors, static_map(_as_columns, state[1], (state[0],))
    return (state[0] * tiling.gain + by_rx * 128) * (ry * (1 / 255)) + (my * by_one + by_mx)


@cuda.jit(device=True, forceinline=True)
def _as_columns(shares: Tile, sums: Tile) -> Tile:
    """From the quad that has read a row of `x` to the threads that hold its sums."""
    totals, lane = across_warp(shares, QUAD, plus), thread_index() % WARP
    source, is_first = lane % QUAD * 2 * QUAD, positions(with_vec(cut(sums, 1)[0], 2)) % 2 == 0
    return as_row(where(is_first, shfl_xor(totals, lane ^ source), shfl_xor(totals, lane ^ source + QUAD)))
