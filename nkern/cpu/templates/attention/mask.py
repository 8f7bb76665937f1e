"""Applies a mask to scores. It lies along the keys, so for a panel it is transposed first."""

import math

from numba import njit

from nkern.cpu.params.attention import Batch, Mask, Sequence, Workspace
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.vector import INLINE, static_map, where
from nkern.cpu.templates.attention.band import hide
from nkern.cpu.templates.attention.batch import row_at
from nkern.cpu.templates.attention.blocks import transpose

Masks = tuple[Mask | None, Mask | None]


@njit(**INLINE)
def mask_vector(
    scores: Vector, masks: Masks, batch: Batch, sequence: Sequence, head: int, row: int, key: int, stop: int
) -> Vector:
    """For one row's scores, from `key` on."""
    entries = static_map(_entries, masks, (batch, sequence, head, row, key, stop))
    return _masked(_masked(scores, entries[0], masks[0]), entries[1], masks[1])


@njit(**INLINE)
def mask_panel(
    scores: Line, masks: Masks, batch: Batch, sequence: Sequence, head: int, top: int, bottom: int, start: int,
    stop: int, work: Workspace,
) -> None:  # fmt: skip
    """The masks and the band, for scores with a row for each key. It overwrites the first rows of `work`'s scratch."""
    static_map(_apply_to_panel, masks, (scores, batch, sequence, head, top, bottom, start, stop, work))
    hide(scores, batch, sequence, top, bottom, start, stop)


@njit(**INLINE)
def _apply_to_panel(
    mask: Mask, scores: Line, batch: Batch, sequence: Sequence, head: int, top: int, bottom: int, start: int,
    stop: int, work: Workspace,
) -> None:  # fmt: skip
    lanes = work.tile.lanes
    for i in range(lanes):
        source = row_at(mask.entries, batch, sequence, head, min(top + i, bottom - 1), stop)
        for key in range(start, stop, lanes):
            store(entry(work.wide.vectors, i, 0), key - start, load(source, key))
    transpose(work.wide.pieces, work.panels.pieces, lanes, stop - start, work.square)
    for j in range(stop - start):
        line = entry(scores, j, 0)
        store(line, 0, _masked(load(line, 0), load(entry(work.panels.vectors, j, 0), 0), mask))


@njit(**INLINE)
def _entries(mask: Mask, batch: Batch, sequence: Sequence, head: int, row: int, key: int, stop: int) -> Vector:
    return load(row_at(mask.entries, batch, sequence, head, row, stop), key)


@njit(**INLINE)
def _masked(scores: Vector, entries: Vector, mask: Mask | None) -> Vector:
    if mask is None:
        return scores
    if mask.is_shift:
        return where(entries == -math.inf, scores, scores - entries)
    return where(entries > 0, scores, -math.inf) if mask.is_bool else scores + entries
