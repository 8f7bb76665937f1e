"""The launches of maps."""

from nkern.core import symbolic
from nkern.core.strides import ceil_div
from nkern.cpu.launch.fused import kernel_of
from nkern.cpu.launch.views import CHUNK, WIDE_VECTOR_BYTES, chunks_for, grid_of, line_of
from nkern.cpu.runtime.kernel import launch
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.jit import arguments

_STREAM_SIZE, _STREAM_WIDTH = 1 << 21, 2048  # Less is likely in the cache, and what follows a short row may be unused.
_TILE_ROWS = 64
_HOP_BYTES = min(2 * WIDE_VECTOR_BYTES, 256)  # Where each Vector is looked up or in another row, fewer are better.
_PAIR_BYTES = 128  # Half a head of 64. A wider Vector would always be ragged.


def prepare(plan: Plan, task: MapTask, reduced: int | None = None) -> None:
    """A reduction reads `reduced` elements for each that it writes."""
    hops = reduced is not None or any(x.extra_axis.indexed for x in task.present)
    size, lanes = task.rows * task.width, _lanes(task, hops)
    operands = tuple(operand and line_of(task, operand, lanes) for operand in task.operands.values())
    tree = kernel_of(task), operands, arguments.extras(task)
    if any(x.is_transposed for x in task.present):
        share = ceil_div(CHUNK, task.width * _TILE_ROWS) * _TILE_ROWS
        launch(plan, "templates.map.run_tiles", (grid_of(task, lanes, share), *tree), lanes, ceil_div(task.rows, share))
        return
    share = ceil_div(size, chunks_for(size * (reduced or 1)) * lanes) * lanes
    streams = symbolic.apply(min, size // _STREAM_SIZE, task.width // _STREAM_WIDTH)
    launch(plan, "templates.map.run_map", (grid_of(task, lanes, share), *tree, streams), lanes, ceil_div(size, share))


def _lanes(task: MapTask, hops: bool) -> int:
    size = task.arithmetic.itemsize
    if any(x.extra_axis.paired for x in task.present):
        return min(WIDE_VECTOR_BYTES, _PAIR_BYTES) // size
    hops = hops and all(x.access != "strided" for x in task.present)
    return (_HOP_BYTES if hops and task.width * size >= _HOP_BYTES else WIDE_VECTOR_BYTES) // size
