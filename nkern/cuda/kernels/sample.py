"""Sampling without a sort. A block finds the least mass that is kept, and then the token, a few bits a pass.

A pass adds in one order for all its candidates, so a sum never falls as it takes in more tokens.
"""

import math
from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Matrix, Place
from nkern.cuda.params.scan import DIGIT_BITS, DRAWN_LOGITS, Draw
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.cursors import only
from nkern.cuda.primitives.layout import at, moved, placed, single
from nkern.cuda.primitives.maths import exp, from_bits, greater, plus
from nkern.cuda.primitives.memory import load, store, store_index
from nkern.cuda.primitives.reductions import across_warp
from nkern.cuda.primitives.threads import block_index, shared_memory, sync_block, thread_index
from nkern.cuda.primitives.tile import (
    as_integer,
    as_tile,
    below,
    constants,
    cut,
    filled,
    ramp,
    reduced,
    where,
    with_vec,
)


@cuda.jit(device=True, forceinline=True)
def sample(
    draw: Draw, uniform: Matrix, tokens: Matrix, sharpness: Tile, cuts: Any, searches: Any, mass_bits: int,
    token_bits: int,
) -> None:  # fmt: skip
    """`sharpness` is the reciprocal of the temperature, and infinite at 0.

    `searches` is a range of the two that find a floor for the masses: 0 counts `top_k` tokens, and 1 weighs `top_p`.
    """
    top_k, top_p, min_p = cuts
    peak = _peak(draw, filled(top_p, -math.inf))
    greedy = (abs(peak) == math.inf) | (sharpness == math.inf)
    zero, vocabulary, digits = filled(peak, 0.0), draw.logits.columns, constants(draw.digits)
    shape, token, floor = (peak, sharpness, greedy, zero), 0, zero
    for search in range(searches[0], searches[1] if mass_bits else 0):
        wanted, weighed, least = top_k, (peak, sharpness, greedy, filled(peak, 1.0)), 0
        if search:
            wanted, weighed = top_p * _masses(draw, shape, floor, 0, vocabulary, as_tile(vocabulary)), shape
        for bits in range(mass_bits, 0, -DIGIT_BITS):
            shift = max(bits - DIGIT_BITS, 0)
            floors = from_bits(least + (digits << shift), peak)
            masses = _masses(draw, weighed, floors, 0, vocabulary, as_tile(vocabulary))
            least += _count((masses >= wanted) & (masses > 0)) << shift
        floor = greater(floor, from_bits(as_tile(least), peak))
    floor = greater(floor, min_p)
    goal = where(greedy, 0.0, load(at(uniform, single(block_index()), single(0))))
    for bits in range(token_bits, 0, -DIGIT_BITS):
        shift = bits - DIGIT_BITS
        masses = _masses(draw, shape, floor, token, min(token + (1 << bits), vocabulary), token + (digits << shift))
        total = reduced(greater, (masses,))
        goal = goal * total if bits == token_bits else goal
        passed = (masses == 0) | (~(masses > goal) & (masses < total))
        token, goal = token + (_count(passed) << shift), goal - reduced(greater, (where(passed, masses, 0.0),))
    store_index(only(at(tokens, single(block_index()), single(0)), thread_index() == 0), as_tile(token))


@cuda.jit(device=True, forceinline=True)
def _logits(draw: Draw, columns: Place) -> Tile:
    """As lanes. Those past the end, and NaN, are -inf."""
    cursor = at(draw.logits, single(block_index()), columns)
    return with_vec(greater(where(cursor.mask, load(cursor), -math.inf), -math.inf), DRAWN_LOGITS)


@cuda.jit(device=True, forceinline=True)
def _peak(draw: Draw, peak: Tile) -> Tile:
    for first in range(0, draw.logits.columns, draw.span):
        peak = greater(peak, reduced(greater, (_logits(draw, placed(draw.columns, first)),)))
    return _across_block(draw, peak, greater)


@cuda.jit(device=True, forceinline=True)
def _masses(draw: Draw, shape: Any, floors: Tile, start: int, stop: int, ends: Tile) -> Tile:
    """For each of the floors or the ends: the mass of the tokens from `start` to the end that reach the floor.

    With a `least_weight` of 1 it is their number.
    """
    peak, sharpness, greedy, least_weight = shape
    sums = where(ends < 0, 0.0, filled(floors, 0.0))
    for first in range(start, stop, draw.span):
        columns = placed(draw.columns, first)
        logits = _logits(draw, columns)
        masses = where(logits == peak, filled(peak, 1.0), where(greedy, 0.0, exp((logits - peak) * sharpness)))
        before = below(with_vec(columns.steps, DRAWN_LOGITS), ends - columns.first)
        weights = where(masses >= floors, greater(masses, least_weight), 0.0)
        sums += reduced(plus, cut(where(before, weights, 0.0), 1))
    return _across_block(draw, sums, plus)


@cuda.jit(device=True, forceinline=True)
def _across_block(draw: Draw, tile: Tile, combine: Any) -> Tile:
    shares, columns = moved(draw.shares, shared_memory()), Place(0, ramp(tile))
    own = only(at(shares, single(thread_index() // WARP), columns), thread_index() % WARP == 0)
    store(own, across_warp(tile, WARP, combine))
    sync_block()
    tile = load(at(shares, single(thread_index() % draw.warps), columns))
    sync_block()
    return across_warp(tile, draw.warps, combine)


@cuda.jit(device=True, forceinline=True)
def _count(conditions: Tile) -> int:
    return as_integer(reduced(plus, (where(conditions, as_tile(1), 0),)))
