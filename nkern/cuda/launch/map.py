"""The launches of maps."""

from typing import Any

from nkern.core import strides
from nkern.core.strides import Shape, ceil_div
from nkern.cuda.launch import tuning
from nkern.cuda.launch.alignment import can_stack
from nkern.cuda.launch.fused import kernel_of
from nkern.cuda.launch.tuning import Tiling
from nkern.cuda.launch.views import USUAL_NDIM, grid_of, view_of
from nkern.cuda.params.hardware import has_pdl
from nkern.cuda.params.views import Sweep, View
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.jit import arguments
from nkern.jit.arguments import Const, Tag, padded


def prepare(plan: Plan[CudaDevice], task: MapTask) -> None:
    tiles = tuning.for_map(task)
    if stacks := tuning.for_stacks(task):
        tiles, other = (stacks, tiles) if can_stack(task, stacks.vec, stacks.height) else (tiles, stacks)
        with plan.only_compiling():  # A row count can decide between the two, and a new one must not compile.
            _launch(plan, task, other)
    _launch(plan, task, tiles)


def _launch(plan: Plan[CudaDevice], task: MapTask, tiles: Tiling) -> None:
    loader, whole = plan.device.loader, task.width - task.width % tiles.vec
    body = sweep_of(loader, task, 0, whole, tiles)
    tail = (
        sweep_of(loader, task, whole, task.width, Tiling(1, 1, tiles.threads))
        if tiles.vec > 1 and not tiles.height
        else None
    )
    tree = body, tail, kernel_of(task), arguments.extras(task)
    call = calling("templates.map.run_map", tree, waits=not body.waits.value)
    launch(plan, call, Block(tiles.threads, tiles.min_blocks_per_sm), body.blocks + (tail.blocks if tail else 0))


def sweep_of(loader: Loader, task: MapTask, start: int, stop: int, tiles: Tiling, group: int | None = None) -> Sweep:
    """Columns `start` to `stop` of every row, cut into a stretch for each `group` threads."""
    count = (stop - start) // tiles.vec
    group = group or tuning.map_group(task, max(count, 1), tiles)
    height = tiles.height or 1
    length, rows = group * tiles.vecs_per_thread // height, (*task.shape[:-2], ceil_div(task.shape[-2], height))
    # Where an operand is transposed, the next row group takes the next row, and finds that in the same sectors.
    place = len(task.shape) - 1 - any(x.is_transposed for x in task.present)

    def ordered(outer: Shape, along: int) -> Shape:
        if task.rows == 1:
            return (along,)
        # An axis beyond the usual ones costs every thread a division, and a product for each operand.
        return outer if len(outer) >= USUAL_NDIM and count <= length else (*outer[:place], along, *outer[place:])

    shape = ordered(rows, max(ceil_div(count, length), 1))

    def jumps(outer: Shape, step: int) -> Any:
        return padded(strides.jumps(shape, ordered(outer, step * length)), USUAL_NDIM, 0)

    def view(operand: Operand) -> View:
        operand, step = operand.sliced(len(task.shape) - 1, start, stop), operand.strides[-1] * tiles.vec
        *outer, down, across = operand.strides
        found = view_of(loader, task, operand, tiles, jumps((*outer, down * height), step), step)
        if tiles.height and operand.is_transposed:
            found = found._replace(pitch=across, spec=Tag(found.spec.value._replace(height=height)))
        return found._replace(slope=down) if tiles.height else found

    room = View(count, jumps((0,) * (len(task.shape) - 1), -1), None, None, None, None, None)
    grid = grid_of(shape, tiles)._replace(count=task.rows // height * ceil_div(count, length))
    operands = tuple(operand and view(operand) for operand in task.operands.values())
    blocks, waits = ceil_div(grid.count * group, tiles.threads), Const(has_pdl(loader.capability))
    return Sweep(blocks, grid, group.bit_length() - 1, Const(tiles.height > 0), room, operands, waits)
