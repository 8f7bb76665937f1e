"""Steps for the row template: how a row is shared among threads, splits and partial sums."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from nkern.core import strides
from nkern.core.dtypes import FLOAT32
from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.task import LONGEST_CHAIN, RowTask
from nkern.wgsl.launch import bindings
from nkern.wgsl.params.steps import QUAD, Step, in_quads
from nkern.wgsl.params.tuning import Tuning
from nkern.wgsl.runtime.adapter import MOST_THREADS
from nkern.wgsl.runtime.gpu import WebGpu

_LEAST_THREADS = 64  # Narrow rows share a workgroup of this size.
_LINE_THREADS = 8  # Threads whose quads make up a cache line. A thread takes a second quad only beyond that.
_RAGGED_QUADS = 8  # The most a thread takes of rows that are moved an element at a time, which is much more code.
_ACROSS_THREADS = 16  # It leaves a workgroup enough row groups for each load to take whole sectors.
_SPLIT_THREADS = 128  # With more, a split is so long that much of the last is empty.
_LIGHT_SUMS = 5  # The most numbers for each element that a light gradient keeps.
_FEW_PARTIALS = 64  # These are allowed whatever the input's size, or a few rows would wait for one another.


class Tiling(NamedTuple):
    threads_per_row: int
    """Threads in a row group, which works on one split of one row at a time."""
    quads: int
    splits: int
    across: bool = False
    """Whether neighbouring threads are in neighbouring row groups, for rows that lie side by side."""

    @property
    def length(self) -> int:
        return self.threads_per_row * self.quads * QUAD

    @property
    def threads(self) -> int:
        return MOST_THREADS if self.across else max(self.threads_per_row, _LEAST_THREADS)


def tiling(task: RowTask, tuning: Tuning) -> Tiling:
    """It depends on the width and not on the number of rows, and is the same for every stage."""
    count = ceil_div(task.width, QUAD)
    if task.lies_across:
        threads_per_row = min(ceil_power(ceil_div(count, tuning.row_quads)), _ACROSS_THREADS)
        quads = min(ceil_div(count, threads_per_row), _RAGGED_QUADS)
        return Tiling(threads_per_row, quads, ceil_div(count, threads_per_row * quads), across=True)
    usual = _usual_quads(task, tuning)
    threads_per_row = min(max(ceil_power(ceil_div(count, usual)), min(ceil_power(count), _LINE_THREADS)), MOST_THREADS)
    quads = ceil_div(count, threads_per_row)
    most = tuning.registers // _tiles(task)
    if not _is_aligned(task):
        most = min(most, _RAGGED_QUADS)
    if quads <= max(most, usual):
        return Tiling(threads_per_row, quads, 1)
    # Whatever quads the last split lacks are masked in all of them.
    quads, usual = ceil_div(count, _SPLIT_THREADS), tuning.row_quads if task.summing else usual
    each = min(range(usual - usual // 4, usual + usual // 4 + 1), key=lambda each: (-quads % each, abs(each - usual)))
    return Tiling(_SPLIT_THREADS, each, ceil_div(quads, each))


def _usual_quads(task: RowTask, tuning: Tuning) -> int:
    """A thread that holds more has fewer others to wait for, which matters most with two passes or a loop over rows."""
    most = _LIGHT_SUMS if task.summing and _is_aligned(task) else 2 if task.formula and task.passes > 1 else 1
    return tuning.light_row_quads if _tiles(task) <= most and task.present[0].dtype.itemsize == 2 else tuning.row_quads


def _is_aligned(task: RowTask) -> bool:
    return task.width % QUAD == 0 and all(in_quads(x) or x.access in ("broadcast", "repeated") for x in task.present)


def prefers_copy(task: RowTask, operand: Operand) -> bool:
    return operand.access == "folded"


def splits(plan: Plan[WebGpu], task: RowTask) -> int:
    return tiling(task, plan.device.tuning).splits


def prepare(plan: Plan[WebGpu], task: RowTask) -> int:
    tuning, max_binding_size = plan.device.tuning, plan.device.max_binding_size
    tiles = tiling(task, tuning)
    partials, summing = _partials(task, tiles, tuning, max_binding_size), task.summing and task.writing
    constants = {
        "kernel": task.kernel,
        "formula": task.formula,
        "scalars": tuple(task.scalars) if task.formula else (),
        "threads": tiles.threads,
        "threads_per_row": tiles.threads_per_row,
        "quads": tiles.quads,
        "current_pass": task.current_pass if task.totals else None,
        "sums": tuple(task.sums),
        "summing": summing,
        "across": tiles.across,
        **_holding(task, tiles, tuning),
    }
    totals = {"totals": task.totals and _as_floats(task.totals)}

    found = []
    for piece, (*first_index, first_column) in _pieces(task, tiles, max_binding_size):
        groups, splits = partials * task.period if summing else piece.rows, ceil_div(piece.width, tiles.length)
        splits = 1 if task.writing and task.only_reduces else splits
        outputs = dict(piece.outputs) if task.writing else dict.fromkeys(piece.outputs)
        outputs |= _partial_sums(task, groups, first_column, piece.width) if summing else dict.fromkeys(task.sums)
        numbers = {name: value for name, value in task.scalars.items() if value is not None} | {
            "reciprocal": 1 / task.width,
            "groups": groups,
            "splits": splits,
            "first_row": sum(map(math.prod, zip(first_index, strides.packed(task.shape[:-1], 1)))),
            "first_column": first_column,
            "all_rows": task.rows,
            "all_columns": task.width,
            "all_splits": tiles.splits,
        }
        workgroups = ceil_div(groups, tiles.threads // tiles.threads_per_row) * splits
        layout = constants | _quads_of(piece, tiles)
        step = Step("rows", layout, piece.shape, piece.inputs, outputs | totals, numbers, workgroups)
        # A row group keeps one `lead` for all its rows.
        alike = not summing or (groups % 2 == 0 and len(piece.shape) == 2)
        # Rows of an odd width are aligned only when there is one, which should not take a shader of its own.
        found.append(replace(step, short_quads=False, in_words=_in_words(piece) if alike else ()))
    if not task.writing:
        group = {"threads": _LEAST_THREADS, "threads_per_row": _LEAST_THREADS}
        numbers = {"first_row": task.current_pass * task.rows, "all_splits": tiles.splits}
        found.append(Step("join", group, (1, 1), {}, totals, numbers, task.rows))
    plan.device.launch(plan, found)
    return partials


def _pieces(task: RowTask, tiles: Tiling, max_binding_size: int) -> Iterator[tuple[RowTask, Shape]]:
    def fits(piece: RowTask) -> bool:
        # `_partials` sees to it that several partials fit; a single one may still be too long.
        sums = ((task.period - 1) * task.width + piece.width) * FLOAT32.itemsize if task.summing else 0
        return max(sums, *map(bindings.span, piece.present)) <= max_binding_size

    def cut(piece: RowTask) -> tuple[int, int]:
        """Outermost first, so that a piece's rows follow one another in the task, from the start of a period."""
        *outer, _ = piece.shape
        for axis, size in enumerate(outer):
            grain = task.period if axis == len(outer) - 1 else 1
            if size > grain:
                return axis, grain
        return len(outer), tiles.length

    return bindings.pieces(task, fits, cut)


def _holding(task: RowTask, tiles: Tiling, tuning: Tuning) -> dict[str, Any]:
    """Which inputs a thread keeps in registers, and how."""
    inputs, summing = {name: x for name, x in task.inputs.items() if x}, task.summing and task.writing
    data = tuple(name for name, x in inputs.items() if _is_data(x))
    if task.live_tiles == 1 < len(data):
        data = ()  # The kernel holds what it makes of them, and there may be no registers for both.
    has_room = tiles.quads <= (_usual_quads(task, tuning) if summing else tuning.row_quads)
    steady = [name for name, x in inputs.items() if not _is_data(x) and not (summing and any(x.strides[:-1]))]
    data, packs = data[: task.live_tiles], tiles.quads > tuning.light_row_quads
    # Two rows of a packed input take a quad's registers, as a sum does.
    held = tiles.quads * (len(data) + sum(map(bool, task.sums.values())))
    fits_packed = packs and all(inputs[name].dtype.itemsize == 2 for name in data) and 3 * held <= 2 * tuning.registers
    return {
        "data": data,
        "steady": tuple(steady) if has_room else (),
        "reads_ahead": summing and (has_room or fits_packed),
        "packs": packs,
    }


def _is_data(x: Operand) -> bool:
    return not x.parameter and x.access != "broadcast"


def _quads_of(piece: RowTask, tiles: Tiling) -> dict[str, Any]:
    """Where a thread's quads lie in a row. The first `whole` need no mask."""
    ragged = piece.width % QUAD > 0
    # Words that move one at a time go faster if neighbouring threads have neighbouring ones.
    apart = ragged and not tiles.across and all(x.dtype.itemsize == 4 or x.access == "broadcast" for x in piece.present)
    return {
        "whole": ((piece.width - 1) % tiles.length + 1) // (QUAD * tiles.threads_per_row),
        "ragged": ragged,
        "spacing": tiles.threads_per_row if apart else 1,
        "word_paired": next(iter(_in_words(piece)), None),
    }


def _in_words(piece: RowTask) -> tuple[str, ...]:
    """16-bit rows of an odd width start on a word and halfway along one by turns.

    Quads are shifted to suit the first such output, or else input. This is that one, and those that start as it does.
    """
    if piece.width % 2 == 0:
        return ()
    starts = {
        name: [distance % 4 for distance in (x.misalignment + x.offset, *x.strides)]
        for name, x in ((piece.outputs if piece.writing else {}) | piece.inputs).items()
        if x and _is_data(x) and x.access == "contiguous" and x.dtype.itemsize == 2 and x.extra_axis.stride % 4 == 0
    }
    return tuple(name for name, each in starts.items() if each == next(iter(starts.values())))


def _tiles(task: RowTask) -> int:
    """How many numbers a kernel keeps for each element of a row, from its first loop to its last."""
    if task.live_tiles == 1:
        return 1
    return task.live_tiles + any(x.parameter for x in task.present) + sum(map(bool, task.sums.values()))


def _partials(task: RowTask, tiles: Tiling, tuning: Tuning, max_binding_size: int) -> int:
    if not task.summing:
        return 0
    rows = task.rows // task.period
    has_many_registers = 2 * tiles.quads > 3 * tuning.row_quads
    threads = tuning.summing_threads // (2 if has_many_registers else 1)
    filling = ceil_div(threads, tiles.threads_per_row * tiles.splits * task.period)
    fitting = max_binding_size // 2 // (task.period * task.width * FLOAT32.itemsize)
    allowed = task.most_partials * 15 // (16 * task.period)  # The rest is for the results of the first reduction.
    allowed = max(allowed, min(rows + 1, _FEW_PARTIALS))
    # A short chain also suits Mesa 22's software driver, which silently leaves a thread's loops after 65535 turns.
    partials = min(max(filling, ceil_div(rows, LONGEST_CHAIN) + 1), allowed, fitting)
    return max(partials - partials % 2, 1)  # With an even number, all of a row group's rows start alike in a word.


def _partial_sums(task: RowTask, groups: int, first_column: int, width: int) -> Operands:
    """These columns of each sum, with a row for each row group."""
    shape = groups, task.width
    layout = shape, strides.packed(shape, FLOAT32.itemsize)
    return {
        name: total and total.view(*layout).sliced(1, first_column, first_column + width)
        for name, total in task.sums.items()
    }


def _as_floats(totals: Operand) -> Operand:
    return replace(totals, dtype=FLOAT32).view((1, totals.size // FLOAT32.itemsize), (0, FLOAT32.itemsize))
