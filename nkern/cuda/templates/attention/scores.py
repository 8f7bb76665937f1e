"""From the products of q and k to logits: the scale, the softcap, the masks and the band."""

import math

from numba import cuda

from nkern.cuda.params.attention import Schedule, Scoring, Work
from nkern.cuda.params.layout import Matrix, ThreadLayout
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import quotient
from nkern.cuda.primitives.layout import along_rows, placed
from nkern.cuda.primitives.memory import load, load_index
from nkern.cuda.primitives.tile import as_row, below, clamp_max, rows_like, static_map, where
from nkern.cuda.templates.attention.rows import tile_rows


@cuda.jit(device=True, forceinline=True)
def logits_of(
    products: Tile, scoring: Scoring, schedule: Schedule, work: Work, head: int, column: int
) -> tuple[Tile, Tile]:
    """For a query head and the step from `column`. They come with their slope in the scaled products."""
    logits, slope = scoring.transform(products, scoring.scale, scoring.cap)
    masks = scoring.bias, scoring.allowed, scoring.shift
    bias, allowed, shift = static_map(_mask_at, masks, (scoring.layout, schedule, work, head, column))
    logits = _masked(logits, bias, allowed, shift)
    rows, columns = placed(scoring.layout.rows, work.row), placed(scoring.layout.columns, column)
    tokens, steps = quotient(rows.first + rows.steps, schedule.stacked.divisor), as_row(columns.steps)
    if column < work.clear_start:
        logits = where(below(steps, tokens + work.low - columns.first), -math.inf, logits)
    if column + schedule.tile_columns > work.clear_stop:
        logits = where(below(steps, clamp_max(tokens + work.high, work.columns) - columns.first), logits, -math.inf)
    return logits, slope


@cuda.jit(device=True, forceinline=True)
def _mask_at(mask: Matrix, layout: ThreadLayout, schedule: Schedule, work: Work, head: int, column: int) -> Cursor:
    return along_rows(mask, tile_rows(mask, schedule, work, head, layout.rows), placed(layout.columns, column))


@cuda.jit(device=True, forceinline=True)
def _masked(logits: Tile, bias: Cursor | None, allowed: Cursor | None, shift: Cursor | None) -> Tile:
    if bias is not None:
        logits = logits + rows_like(load(bias), logits)
    if allowed is not None:
        logits = where(rows_like(load_index(allowed), logits) > 0, logits, -math.inf)
    if shift is not None:
        shifts = rows_like(load(shift), logits)
        logits = where(shifts == -math.inf, logits, logits - shifts)
    return logits
