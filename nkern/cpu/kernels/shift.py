"""The token shift and its gradient."""

from typing import Any

from numba import njit

from nkern.cpu.params.rows import Grid, Line
from nkern.cpu.params.scan import Batch
from nkern.cpu.primitives.lines import entry, seek
from nkern.cpu.primitives.memory import load, store
from nkern.cpu.primitives.vector import INLINE, static_map
from nkern.cpu.templates.sequences import mark

Maybe = Line | None


@njit(**INLINE)
def token_shift(chunk: int, grid: Grid, batch: Batch, x: Line, state: Line, mix: Maybe, y: Maybe, update: int) -> None:
    """Only a sequence's first token reads its slot, so that is the one to update it: no other thread can be behind."""
    for t in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
        slot, length = mark(batch.marks, batch.length, t)
        if slot < 0:
            _blend(grid, t, x, entry(x, t - 1, grid.width), mix, y)
            continue
        kept = entry(state, slot, grid.width)
        _blend(grid, t, x, kept, mix, y)
        if update:
            for j in range(0, grid.width, grid.lanes):
                store(kept, j, load(entry(x, t + length - 1, grid.width), j))


@njit(**INLINE)
def _blend(grid: Grid, t: int, x: Line, previous: Line, mix: Maybe, y: Maybe) -> None:
    if y is not None:
        for g in range(y.extra_size):
            shares, result = seek(mix, g, (t,), grid.width), seek(y, g, (t,), grid.width)
            for j in range(0, grid.width, grid.lanes):
                share = load(shares, j)
                store(result, j, share * load(entry(x, t, grid.width), j) + (1 - share) * load(previous, j))


@njit(**INLINE)
def token_shift_bwd(chunk: int, grid: Grid, batch: Batch, inputs: Any, outputs: Any) -> None:
    """A token finishes the gradient of the one before it, and a sequence's first that of its last."""
    (grad, x, mix, state), (d_x, d_mix, d_state), width = inputs, outputs, grid.width
    for t in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
        slot, length = mark(batch.marks, batch.length, t)
        own_grad, own_x, own_mix, own_d_mix = static_map(entry, (grad, x, mix, d_mix), (t, width))
        other_grad, other_x, other_mix, other_d_x = static_map(entry, (grad, x, mix, d_x), (t + length - 1, width))
        for j in range(0, width, grid.lanes):
            g = load(own_grad, j)
            later = handed = (1 - load(own_mix, j)) * g
            if slot < 0:
                previous = load(other_x, j)
            else:
                previous, later = load(entry(state, slot, width), j), load(entry(d_state, slot, width), j)
                store(entry(d_state, slot, width), j, handed)
            store(own_d_mix, j, (load(own_x, j) - previous) * g)
            store(other_d_x, j, load(other_mix, j) * load(other_grad, j) + later)
