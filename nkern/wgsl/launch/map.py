"""Steps for the map template."""

from collections.abc import Iterator
from dataclasses import replace

from nkern.core.strides import ceil_div
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.wgsl.launch import bindings
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.adapter import MOST_THREADS
from nkern.wgsl.runtime.gpu import WebGpu


def prepare(plan: Plan[WebGpu], task: MapTask) -> None:
    plan.device.launch(plan, steps(task, plan.device, plan.device.tuning.map_quads))


def steps(task: MapTask, gpu: WebGpu, quads: int) -> Iterator[Step]:
    tuning, max_binding_size = gpu.tuning, gpu.max_binding_size
    activation = next(filter(None, task.activations), "")
    constants = {
        "kernel": task.kernel,
        "activation": activation.removesuffix("_grad"),
        "packs_halves": tuning.packs_halves,
        "threads": MOST_THREADS,
        "quads": quads,
    }

    def fits(piece: MapTask) -> bool:
        return all(bindings.span(operand) <= max_binding_size for operand in piece.present)

    for band, numbers in _bands(task, max_binding_size):
        for piece, _ in bindings.pieces(band, fits, _longest_axis):
            workgroups = ceil_div(piece.rows * ceil_div(piece.width, QUAD), MOST_THREADS * quads)
            yield Step("map", constants, piece.shape, piece.inputs, piece.outputs, task.scalars | numbers, workgroups)


def _bands(task: MapTask, max_binding_size: int) -> Iterator[tuple[MapTask, dict[str, int]]]:
    """A look-up in a table that no binding covers runs once for each band of its rows. Other tasks run once."""
    name, table = next(((name, x) for name, x in task.inputs.items() if x and x.extra_axis.indexed), ("", None))
    if not table:
        yield task, {}
        return
    (entries, pitch, _), whole = table.extra_axis, bindings.span(table) <= max_binding_size
    rows = max(entries if whole else max_binding_size // 2 // max(abs(pitch), 1), 1)
    for first in range(0, max(entries, 1), rows):
        extra_axis = table.extra_axis._replace(size=min(rows, entries - first))
        band = replace(table, offset=table.offset + first * pitch, extra_axis=extra_axis)
        yield replace(task, inputs=task.inputs | {name: band}), {"first_entry": first, "entries": entries}


def _longest_axis(piece: MapTask) -> tuple[int, int]:
    """The axis along which the largest operand reaches furthest."""
    operand = max(piece.present, key=bindings.span)
    reaches = [(size - 1) * abs(stride) for size, stride in zip(operand.shape, operand.strides)]
    return reaches.index(max(reaches)), 1
