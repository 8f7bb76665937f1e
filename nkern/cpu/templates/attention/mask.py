"""Applies a mask to scores. It lies along the keys, so for a panel it is transposed first."""

import math

from numba import njit

from nkern.cpu.params.attention import Batch, Mask, Sequence, Workspace
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.vector import INLINE, where
from nkern.cpu.templates.attention.batch import row_at
from nkern.cpu.templates.attention.blocks import transpose


@njit(**INLINE)
def _masked(scores: Vector, entries: Vector, mask: Mask) -> Vector:
    if mask.is_shift:
        return where(entries == -math.inf, scores, scores - entries)
    return where(entries > 0, scores, -math.inf) if mask.is_bool else scores + entries


@njit(**INLINE)
def mask_vector(
    scores: Vector, mask: Mask | None, batch: Batch, sequence: Sequence, head: int, row: int, key: int, stop: int
) -> Vector:
    """For one row's scores, from `key` on."""
    if mask is None:
        return scores
    return _masked(scores, load(row_at(mask.entries, batch, sequence, head, row, stop), key), mask)


@njit(**INLINE)
def mask_panel(
    scores: Line, mask: Mask | None, batch: Batch, sequence: Sequence, head: int, top: int, bottom: int, start: int,
    stop: int, work: Workspace,
) -> None:  # fmt: skip
    """For scores with a row for each of these keys. It overwrites the first rows of both kinds of scratch."""
    if mask is None:
        return
    lanes = work.tile.lanes
    for i in range(lanes):
        source = row_at(mask.entries, batch, sequence, head, min(top + i, bottom - 1), stop)
        for key in range(start, stop, lanes):
            store(entry(work.wide.vectors, i, 0), key - start, load(source, key))
    transpose(work.wide.pieces, work.panels.pieces, lanes, stop - start, work.square)
    for j in range(stop - start):
        line = entry(scores, j, 0)
        store(line, 0, _masked(load(line, 0), load(entry(work.panels.vectors, j, 0), 0), mask))
