"""The launches of maps and folds."""

from typing import Any

from nkern import strides
from nkern.cuda import tiling
from nkern.cuda.kernels import Block, Loader, bound
from nkern.cuda.records import Fold, Form, Sweep, View
from nkern.cuda.tiling import Tiling
from nkern.cuda.views import USUAL_RANK, grid_of, template_call, view_of
from nkern.jit import arguments
from nkern.jit.arguments import Fixed, Function, Tag, padded
from nkern.strides import Shape, ceil_div
from nkern.tasks import Launch, Operand, Task

_FOLDS = ("movement.fold", "quantize.column_peaks")


def prepare(loader: Loader, task: Task) -> Launch:
    return prepare_folds(loader, [task]) if task.kernel in _FOLDS else _prepare_map(loader, task)


def _prepare_map(loader: Loader, task: Task) -> Launch:
    tiles = tiling.for_map(task)
    whole = task.width - task.width % tiles.lanes
    body = _sweep(loader, task, 0, whole, tiles)
    tail = _sweep(loader, task, whole, task.width, Tiling(1, 1, tiles.threads)) if tiles.lanes > 1 else None
    call = template_call("run_map", body, tail, Function(task.kernel), arguments.extras(task))
    return bound(loader, call, Block(tiles.threads, tiles.least_blocks), body.blocks + (tail.blocks if tail else 0))


def prepare_folds(loader: Loader, tasks: list[Task]) -> Launch:
    """They share a launch, which is most of what a small one costs."""
    folds, blocks, shared_bytes = [], 0, 0
    for task in tasks:
        tiles = tiling.for_fold(task, loader.multiprocessors)
        sweep = _sweep(loader, task, 0, task.width, tiles)
        sweep = sweep._replace(blocks=ceil_div(sweep.grid.count * tiles.team, tiles.threads))
        form = Form(task.arithmetic.name, task.arithmetic.name, loader.capability, tiles.lanes, space="shared")
        folds.append(Fold(sweep, blocks, Fixed(tiles.team), Tag(form)))
        blocks += sweep.blocks
        shared_bytes = max(shared_bytes, tiles.threads * tiles.lanes * task.arithmetic.itemsize)
    call = template_call("run_folds", tuple(folds), Function(task.kernel), arguments.extras(task))
    return bound(loader, call, Block(tiles.threads, shared_bytes=shared_bytes), blocks)


def _sweep(loader: Loader, task: Task, start: int, stop: int, tiles: Tiling) -> Sweep:
    """Columns `start` to `stop` of every row, cut into stretches."""
    count = (stop - start) // tiles.lanes
    team = 1 if task.kernel in _FOLDS else tiling.map_team(task, max(count, 1), tiles)
    length = team * tiles.runs
    # Where an operand is transposed, the next team takes the next row, and finds that in the same sectors.
    place = len(task.shape) - 1 - any(x.is_transposed for x in task.present)

    def ordered(outer: Shape, along: int) -> Shape:
        return (along,) if task.rows == 1 else (*outer[:place], along, *outer[place:])

    shape = ordered(task.shape[:-1], max(ceil_div(count, length), 1))

    def jumps(outer: Shape, step: int) -> Any:
        return padded(strides.jumps(shape, ordered(outer, step * length)), USUAL_RANK, 0)

    def view(operand: Operand) -> View:
        operand, step = operand.sliced(len(task.shape) - 1, start, stop), operand.strides[-1] * tiles.lanes
        return view_of(loader, task, operand, tiles, jumps(operand.strides[:-1], step), step)

    room = View(count, jumps((0,) * (len(task.shape) - 1), -1), None, None, None, None, None)
    grid = grid_of(shape, tiles)._replace(count=task.rows * ceil_div(count, length))
    operands = tuple(operand and view(operand) for operand in task.operands.values())
    return Sweep(ceil_div(grid.count * team, tiles.threads), grid, team.bit_length() - 1, room, operands)
