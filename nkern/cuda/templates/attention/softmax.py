"""The online softmax of a tile's rows, one step of columns at a time."""

import math

from numba import cuda

from nkern.cuda.params.attention import Results, Schedule, Scoring, Softmax, Work
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.maths import exp2, fma, greater, log, plus
from nkern.cuda.primitives.memory import store
from nkern.cuda.primitives.mma import store_accumulator
from nkern.cuda.primitives.reductions import across_warp
from nkern.cuda.primitives.tile import any_of, cut, cut_columns, filled, reduced, static_map, where
from nkern.cuda.templates.attention.rows import cursor_of

# Scaling a logit and subtracting the peak take one instruction, but the scaled peak is rounded. Beyond this its error
# would show in 16 bits.
_LARGEST_EXPONENT = 1024.0


@cuda.jit(device=True, forceinline=True)
def unseen(sums: Tile) -> Softmax:
    """Before any column, for the rows of an accumulator."""
    column = cut_columns(sums, 1)[0]
    return Softmax(filled(column, -math.inf), filled(column, 0.0))


@cuda.jit(device=True, forceinline=True)
def absorb(softmax: Softmax, logits: Tile, scoring: Scoring) -> tuple[Softmax, Tile, Tile]:
    """The softmax after a step, the step's weights, and the factor by which those before it shrink."""
    found = across_warp(reduced(greater, cut(logits, 1)), QUAD, greater)
    peak = where(found > softmax.peak + scoring.slack, found, softmax.peak)
    shift = where(peak > -math.inf, peak, 0.0)
    decay, exponent = exp2((softmax.peak - shift) * scoring.factor), shift * scoring.factor
    if scoring.exact or any_of(abs(exponent) > _LARGEST_EXPONENT):
        logits, exponent = logits - shift, filled(exponent, 0.0)
    weights = exp2(fma(logits, scoring.factor, -exponent))
    return Softmax(peak, softmax.mass * decay + reduced(plus, cut(weights, 1))), weights, decay


@cuda.jit(device=True, forceinline=True)
def decayed(sums: Tile, decay: Tile) -> Tile:
    if any_of(decay < 1):
        return sums * decay
    return sums


@cuda.jit(device=True, forceinline=True)
def store_results(
    results: Results, sums: Tile, softmax: Softmax, scoring: Scoring, schedule: Schedule, work: Work
) -> None:
    y, lse, peak, mass = static_map(cursor_of, results, (schedule, work, scoring.layout.rows, 0))
    total = across_warp(softmax.mass, QUAD, plus)
    store_accumulator(y, normalised(sums, total))
    store(lse, (softmax.peak if scoring.exact else softmax.peak * scoring.scale) + log(total))
    store(peak, softmax.peak)
    store(mass, total)


@cuda.jit(device=True, forceinline=True)
def normalised(sums: Tile, mass: Tile) -> Tile:
    if any_of(mass == 0):
        return where(mass == 0, 0.0, sums / mass)
    return sums / mass
