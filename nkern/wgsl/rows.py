"""Steps for the row template: how a row is shared among threads, segments and partial sums."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nkern import strides
from nkern.dtypes import FLOAT32
from nkern.strides import Shape, ceil_div, ceil_power
from nkern.tasks import LONGEST_CHAIN, Operand, Operands, Task
from nkern.wgsl import windows
from nkern.wgsl.adapter import MOST_THREADS
from nkern.wgsl.steps import QUAD, Step, in_quads
from nkern.wgsl.tuning import Tuning

_LEAST_THREADS = 64  # Narrow rows share a workgroup of this size.
_LINE_LANES = 8  # Lanes whose quads make up a cache line. A thread takes a second quad only beyond that.
_RAGGED_QUADS = 8  # The most a thread takes of rows that are moved an element at a time, which is much more code.
_ACROSS_LANES = 16  # It leaves a workgroup enough teams for each load to take whole sectors.
_AHEAD_QUADS = 4  # With more, a thread has no registers for its next row.


class Tiling(NamedTuple):
    lanes: int
    """Threads in a team, which works on one segment of one row at a time."""
    quads: int
    segments: int
    across: bool = False
    """Whether neighbouring threads are in neighbouring teams, for rows that lie side by side."""

    @property
    def length(self) -> int:
        return self.lanes * self.quads * QUAD

    @property
    def threads(self) -> int:
        return MOST_THREADS if self.across else max(self.lanes, _LEAST_THREADS)


def tiling(task: Task, tuning: Tuning) -> Tiling:
    """It depends on the width and not on the number of rows, and is the same for every stage."""
    count = ceil_div(task.width, QUAD)
    if task.lies_across:
        lanes = min(ceil_power(ceil_div(count, tuning.row_quads)), _ACROSS_LANES)
        quads = min(ceil_div(count, lanes), _RAGGED_QUADS)
        return Tiling(lanes, quads, ceil_div(count, lanes * quads), across=True)
    light = _tiles(task) == 1 and task.present[0].dtype.itemsize == 2
    usual = tuning.light_row_quads if light else tuning.row_quads
    lanes = min(max(ceil_power(ceil_div(count, usual)), min(ceil_power(count), _LINE_LANES)), MOST_THREADS)
    quads = ceil_div(count, lanes)
    most = tuning.registers // _tiles(task)
    if task.width % QUAD or not all(in_quads(x) or x.access in ("broadcast", "repeated") for x in task.present):
        most = min(most, _RAGGED_QUADS)
    if quads <= max(most, usual):
        return Tiling(lanes, quads, 1)
    return Tiling(lanes, tuning.row_quads, ceil_div(quads, tuning.row_quads))


def steps(task: Task, tuning: Tuning, window: int) -> tuple[list[Step], int]:
    """The steps of one stage, and how many parts they write to each sum."""
    tiles = tiling(task, tuning)
    parts, summing = _parts(task, tiles, tuning, window), task.summing and task.writing
    constants = {
        "kernel": task.kernel,
        "packs_halves": tuning.packs_halves,
        "threads": tiles.threads,
        "lanes": tiles.lanes,
        "quads": tiles.quads,
        "stage": task.stage if task.totals else None,
        "paired": _paired(task),
        "sums": tuple(task.sums),
        "summing": summing,
        "across": tiles.across,
        "read_ahead": ("grad", "x") if summing and tiles.quads <= _AHEAD_QUADS else (),
    }
    totals = {"totals": task.totals and _as_floats(task.totals)}

    found = []
    for piece, (*first_index, first_column) in _pieces(task, tiles, window):
        teams, segments = parts * task.period if summing else piece.rows, ceil_div(piece.width, tiles.length)
        outputs = dict(piece.outputs) if task.writing else dict.fromkeys(piece.outputs)
        outputs |= _partial_sums(task, teams, first_column, piece.width) if summing else dict.fromkeys(task.sums)
        numbers = task.scalars | {
            "reciprocal": 1 / task.width,
            "teams": teams,
            "segments": segments,
            "first_row": sum(map(math.prod, zip(first_index, strides.packed(task.shape[:-1], 1)))),
            "first_column": first_column,
            "all_rows": task.rows,
            "all_segments": tiles.segments,
        }
        workgroups = ceil_div(teams, tiles.threads // tiles.lanes) * segments
        whole = {"whole": _whole_quads(piece.width, tiles)}
        step = Step("rows", constants | whole, piece.shape, piece.inputs, outputs | totals, numbers, workgroups)
        # Rows of an odd width are aligned only when there is one, which should not take a shader of its own.
        found.append(replace(step, short_quads=False))
    if not task.writing:
        team = {"threads": _LEAST_THREADS, "lanes": _LEAST_THREADS}
        numbers = {"first_row": task.stage * task.rows, "all_segments": tiles.segments}
        found.append(Step("join", team, (1, 1), {}, totals, numbers, task.rows))
    return found, parts


def _pieces(task: Task, tiles: Tiling, window: int) -> Iterator[tuple[Task, Shape]]:
    def fits(piece: Task) -> bool:
        # `_parts` sees to it that several parts fit; a single one may still be too long.
        sums = ((task.period - 1) * task.width + piece.width) * FLOAT32.itemsize if task.summing else 0
        return max(sums, *map(windows.span, piece.present)) <= window

    def cut(piece: Task) -> tuple[int, int]:
        """Outermost first, so that a piece's rows follow one another in the task, from the start of a period."""
        *outer, _ = piece.shape
        for axis, size in enumerate(outer):
            grain = task.period if axis == len(outer) - 1 else 1
            if size > grain:
                return axis, grain
        return len(outer), tiles.length

    return windows.pieces(task, fits, cut)


def _whole_quads(width: int, tiles: Tiling) -> int:
    """How many of each thread's quads need no mask."""
    return tiles.quads if width % tiles.length == 0 else tiles.quads - 1 if tiles.segments == 1 else 0


def _paired(task: Task) -> str | None:
    """A 16-bit output whose rows of an odd width start on a word and halfway along one by turns."""
    if task.width % 2 == 0 or not task.writing:
        return None
    return next(
        (name for name, y in task.outputs.items() if y and y.access == "contiguous" and y.dtype.itemsize == 2), None
    )


def _tiles(task: Task) -> int:
    """How many numbers a kernel keeps for each element of a row, from its first loop to its last."""
    if "grad" not in task.inputs:
        return 1
    return 2 + bool(task.inputs.get("weight")) + sum(map(bool, task.sums.values()))


def _parts(task: Task, tiles: Tiling, tuning: Tuning, window: int) -> int:
    if not task.summing:
        return 0
    rows = task.rows // task.period
    filling = ceil_div(tuning.summing_threads, tiles.lanes * tiles.segments * task.period)
    fitting = window // 2 // (task.period * task.width * FLOAT32.itemsize)
    allowed = task.most_parts * 15 // (16 * task.period)  # The rest is for the results of the first fold.
    # A short chain also suits Mesa 22's software driver, which silently leaves a thread's loops after 65535 turns.
    parts = min(max(filling, ceil_div(rows, LONGEST_CHAIN) + 1), allowed, fitting)
    return max(parts - parts % 2, 1)  # With an even number, all of a team's rows start alike in a word.


def _partial_sums(task: Task, teams: int, first_column: int, width: int) -> Operands:
    """These columns of each sum, with a row for each team."""
    shape = teams, task.width
    layout = shape, strides.packed(shape, FLOAT32.itemsize)
    return {
        name: total and total.view(*layout).sliced(1, first_column, first_column + width)
        for name, total in task.sums.items()
    }


def _as_floats(totals: Operand) -> Operand:
    return replace(totals, dtype=FLOAT32).view((1, totals.size // FLOAT32.itemsize), (0, FLOAT32.itemsize))
