"""Steps for the map template."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nkern.core.strides import ceil_div
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.wgsl.launch import bindings
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.adapter import MOST_THREADS
from nkern.wgsl.runtime.gpu import WebGpu


def prepare(plan: Plan[WebGpu], task: MapTask) -> None:
    halves = 2 if any(x.extra_axis.paired for x in task.present) else 1
    plan.device.launch(plan, steps(task, plan.device, {"quads": ceil_div(plan.device.tuning.map_quads, halves)}))


def steps(task: MapTask, gpu: WebGpu, constants: dict[str, Any], across: int | None = None) -> Iterator[Step]:
    """`across` is for a reduction: how many quads a workgroup has side by side."""
    activation = next(filter(None, task.activations), "")
    constants = constants | {
        "kernel": task.kernel,
        "formula": task.formula,
        "scalars": tuple(task.scalars) if task.formula else (),
        "activation": activation.removesuffix("_grad"),
        "threads": MOST_THREADS,
    }
    scalars, quads = task.scalars | ({"across": across} if across else {}), constants["quads"]

    def fits(piece: MapTask) -> bool:
        return all(bindings.span(operand) <= gpu.max_binding_size for operand in piece.present)

    for band, numbers in _bands(task, gpu.max_binding_size):
        for piece, _ in bindings.pieces(band, fits, _cut):
            workgroups = ceil_div(piece.rows * ceil_div(piece.width, QUAD), (across or MOST_THREADS) * quads)
            yield Step("map", constants, piece.shape, piece.inputs, piece.outputs, scalars | numbers, workgroups)


def _bands(task: MapTask, max_binding_size: int) -> Iterator[tuple[MapTask, dict[str, int]]]:
    """A look-up in tables that no binding covers runs once for each band of their rows. Other tasks run once."""
    tables = {name: x for name, x in task.inputs.items() if x and x.extra_axis.indexed}
    if not tables:
        yield task, {}
        return
    largest = max(tables.values(), key=bindings.span)
    entries, whole = largest.extra_axis.size, bindings.span(largest) <= max_binding_size
    pitch = max(abs(table.extra_axis.stride) for table in tables.values())
    rows = max(entries if whole else max_binding_size // 2 // max(pitch, 1), 1)
    for first in range(0, max(entries, 1), rows):
        bands = {name: _band(table, first, min(rows, entries - first)) for name, table in tables.items()}
        yield replace(task, inputs=task.inputs | bands), {"first_entry": first, "entries": entries}


def _band(table: Operand, first: int, rows: int) -> Operand:
    axis = table.extra_axis
    return replace(table, offset=table.offset + first * axis.stride, extra_axis=axis._replace(size=rows))


def _cut(piece: MapTask) -> tuple[int, int]:
    return bindings.longest_axis(max(piece.present, key=bindings.span)), 1
