"""The merge of the splits of each query's keys, in an order that depends on their number alone."""

import math
from typing import Any

from numba import cuda

from nkern.cuda.params.attention import MERGE_LANES, Merge
from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.views import Tile
from nkern.cuda.primitives.layout import at, divided, moved, placed, single
from nkern.cuda.primitives.maths import exp2, greater, log, plus
from nkern.cuda.primitives.memory import load, regrouped, store, zeros
from nkern.cuda.primitives.reductions import across_warp
from nkern.cuda.primitives.threads import block_index, thread_index
from nkern.cuda.primitives.tile import as_row, cut_columns, filled, reduced, static_map, where
from nkern.cuda.templates.attention.softmax import normalised


@cuda.jit(device=True, forceinline=True)
def run_merge(merge: Merge, matrices: Any) -> None:
    """The Matrices have a row for each split: of the splits' y, peak and mass, and of the merged y and any lse."""
    number = (block_index() * merge.threads + thread_index()) // WARP
    if number >= merge.count:
        return
    number, chunk = divided(number, merge.chunks)
    number, head = divided(number, merge.heads)
    batch, token = divided(number, merge.tokens)
    parts, peaks, masses, y, lse = static_map(_of_query, matrices, (batch, token, head))
    splits, columns = placed(merge.layout.rows, 0), placed(merge.layout.columns, chunk * merge.span)
    batch_splits, peak = MERGE_LANES * len(splits.steps), filled(merge.factor, -math.inf)
    for first in range(0, merge.splits, batch_splits):
        found = at(peaks, placed(merge.layout.rows, first), single(0))
        peak = greater(peak, reduced(greater, (where(found.mask, load(found), -math.inf),)))
    peak = across_warp(peak, MERGE_LANES, greater)
    shift, mass = where(peak > -math.inf, peak, 0.0), filled(peak, 0.0)
    sums = zeros(at(parts, single(0), columns))
    for first in range(0, merge.splits, batch_splits):
        splits = placed(merge.layout.rows, first)
        found = at(peaks, splits, single(0))
        weights = where(
            found.mask, load(at(masses, splits, single(0))) * exp2((load(found) - shift) * merge.factor), 0.0
        )
        sums += as_row(reduced(plus, cut_columns(weights * load(at(parts, splits, columns)), 1)))
        mass += reduced(plus, (weights,))
    sums, mass = across_warp(sums, MERGE_LANES, plus), across_warp(mass, MERGE_LANES, plus)
    if thread_index() % MERGE_LANES == 0:
        target = at(y, single(0), placed(merge.stored, chunk * merge.span))
        store(target, regrouped(normalised(sums, mass), target))
        _store_lse(lse, columns.first, peak * merge.unit + log(mass))


@cuda.jit(device=True, forceinline=True)
def _of_query(matrix: Matrix, batch: int, token: int, head: int) -> Matrix:
    return moved(matrix, batch * matrix.jumps[0] + token * matrix.jumps[1] + head * matrix.jumps[2])


@cuda.jit(device=True, forceinline=True)
def _store_lse(lse: Matrix | None, column: int, value: Tile) -> None:
    if lse is not None:
        store(at(lse, single(0), single(column)), value)
