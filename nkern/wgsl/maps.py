"""Steps for the map template."""

from collections.abc import Iterator
from dataclasses import replace

from nkern.strides import ceil_div
from nkern.tasks import Task
from nkern.wgsl import windows
from nkern.wgsl.adapter import MOST_THREADS
from nkern.wgsl.steps import QUAD, Step
from nkern.wgsl.tuning import Tuning

_FOLDS = ("movement.fold", "quantize.column_peaks", "product.finish")


def steps(task: Task, tuning: Tuning, window: int) -> Iterator[Step]:
    # A fold has loads enough in flight, and few columns to share out.
    quads = 1 if task.kernel in _FOLDS else tuning.map_quads
    constants = {
        "kernel": task.kernel,
        "activation": task.activation,
        "packs_halves": tuning.packs_halves,
        "threads": MOST_THREADS,
        "quads": quads,
    }

    def fits(piece: Task) -> bool:
        return all(windows.span(operand) <= window for operand in piece.present)

    for band, numbers in _bands(task, window):
        for piece, _ in windows.pieces(band, fits, _longest_axis):
            workgroups = ceil_div(piece.rows * ceil_div(piece.width, QUAD), MOST_THREADS * quads)
            yield Step("map", constants, piece.shape, piece.inputs, piece.outputs, task.scalars | numbers, workgroups)


def _bands(task: Task, window: int) -> Iterator[tuple[Task, dict[str, int]]]:
    """A `take` from a table that no binding covers runs once for each band of its rows. Other tasks run once."""
    table = task.inputs.get("table")
    if not table:
        yield task, {}
        return
    whole = windows.span(table) <= window
    rows = max(table.depth if whole else window // 2 // max(abs(table.pitch), 1), 1)
    for first in range(0, max(table.depth, 1), rows):
        band = replace(table, offset=table.offset + first * table.pitch, depth=min(rows, table.depth - first))
        yield replace(task, inputs=task.inputs | {"table": band}), {"first_entry": first, "entries": table.depth}


def _longest_axis(piece: Task) -> tuple[int, int]:
    """The axis along which the largest operand reaches furthest."""
    operand = max(piece.present, key=windows.span)
    reaches = [(size - 1) * abs(stride) for size, stride in zip(operand.shape, operand.strides)]
    return reaches.index(max(reaches)), 1
