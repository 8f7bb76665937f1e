"""Describes a task to its template, and binds it to the compiled kernel."""

import math
from typing import Any

from nkern import strides
from nkern.cuda import tiling
from nkern.cuda.kernels import Block, Loader, calling
from nkern.cuda.products import launch as products
from nkern.cuda.records import (
    MAILBOX_BYTES,
    PLACES,
    RUN_BYTES,
    SLOTS,
    WARP,
    Divisor,
    Form,
    Grid,
    Slots,
    Space,
    Sweep,
    Team,
    View,
)
from nkern.cuda.scans import launch as scans
from nkern.cuda.tiling import Tiling
from nkern.jit import arguments
from nkern.jit.arguments import Address, Arguments, Fixed, Function, Real, Tag, padded
from nkern.plan import Plan
from nkern.products import Product, Weight
from nkern.scans import Sampling, Scan, Shift
from nkern.strides import Shape, ceil_div, ceil_power
from nkern.targets import Device
from nkern.tasks import Launch, Operand, Task

_FOLDS = ("movement.fold", "quantize.column_peaks")
_USUAL_RANK = 3
_ROWS_A_PART = 16  # At least; it keeps partial sums well under the input's size.
_SMALL_SUMS = 1 << 15  # Elements of partial sums that are allowed whatever the input's size.

Views = tuple[View | None, ...]


class Launcher(Device):
    """The half of a CUDA Device that prepares launches."""

    loader: Loader
    fold_depth = 1 << 14

    def prepare_map(self, task: Task) -> Launch:
        return (_prepare_fold if task.kernel in _FOLDS else _prepare_map)(self.loader, task)

    def segments(self, task: Task) -> int:
        tiles = tiling.for_rows(task, self.loader.capability)
        return tiles.segments if tiles.staged else 1

    def prepare_rows(self, task: Task) -> tuple[Launch, int]:
        return _prepare_rows(self.loader, task)

    def multiply(self, plan: Plan, product: Product) -> None:
        products.multiply(self.loader, plan, product)

    def decode(self, plan: Plan, weight: Weight, y: Operand) -> None:
        products.decode(self.loader, plan, weight, y)

    def shift(self, plan: Plan, shift: Shift) -> None:
        plan.launch(scans.shift(self.loader, shift))

    def scan(self, plan: Plan, scan: Scan) -> None:
        plan.launch(scans.scan(self.loader, scan))

    def sample(self, plan: Plan, sampling: Sampling) -> None:
        plan.launch(scans.sample(self.loader, sampling))


def _prepare_map(loader: Loader, task: Task) -> Launch:
    tiles = tiling.for_map(task)
    whole = task.width - task.width % tiles.lanes
    body = _sweep(loader, task, 0, whole, tiles)
    tail = _sweep(loader, task, whole, task.width, Tiling(1, 1, tiles.threads)) if tiles.lanes > 1 else None
    bound = _arguments("run_map", body, tail, Function(task.kernel), arguments.extras(task))
    kernel = loader.kernel(bound.signature, Block(tiles.threads, tiles.least_blocks))
    return kernel.bind(body.blocks + (tail.blocks if tail else 0), bound)


def _prepare_fold(loader: Loader, task: Task) -> Launch:
    tiles = tiling.for_fold(task, loader.multiprocessors)
    sweep = _sweep(loader, task, 0, task.width, tiles)
    form = Form(task.arithmetic.name, task.arithmetic.name, loader.capability, tiles.lanes, space="shared")
    bound = _arguments("run_fold", sweep, Fixed(tiles.team), Tag(form), Function(task.kernel), arguments.extras(task))
    block = Block(tiles.threads, shared_bytes=tiles.threads * tiles.lanes * task.arithmetic.itemsize)
    return loader.kernel(bound.signature, block).bind(ceil_div(sweep.grid.count * tiles.team, tiles.threads), bound)


def _prepare_rows(loader: Loader, task: Task) -> tuple[Launch, int]:
    tiles, rank = tiling.for_rows(task, loader.capability), _compiled_rank(task)

    def views(operands: Any, wanted: bool = True) -> Views:
        return tuple(_row_view(loader, task, item, tiles, rank) if item and wanted else None for item in operands)

    (inputs, block), outputs = (
        _shared(task, tiles, views(task.inputs.values())),
        views(task.outputs.values(), task.writing),
    )
    sums, extras = views(task.sum_rows(), task.writing), arguments.extras(task)
    grid, team = _grid(task.shape[:-1], tiles, rank)._replace(rank=Fixed(rank)), _team(loader, task, tiles)

    def described(teams: int) -> Arguments:
        if any(sums):
            return _arguments(
                "run_summing_rows", grid, team, teams, Function(task.kernel), inputs, outputs, sums, extras
            )
        ahead = teams if tiles.clustered else None  # Smaller teams are many, and some are always loading.
        return _arguments("run_rows", grid, team, ahead, Function(task.kernel), inputs, outputs + sums, extras)

    kernel = loader.kernel(described(0).signature, block)
    side_by_side = tiles.threads // tiles.team
    teams = max(kernel.resident() * side_by_side // tiles.segments, 1)
    teams = _summing_teams(task, teams) if any(sums) else teams
    blocks = ceil_div(teams if any(sums) else task.rows, side_by_side) * tiles.segments
    return kernel.bind(blocks, described(teams)), teams // task.period


def _compiled_rank(task: Task) -> int:
    """The axes that a kernel finds its row by. Each costs it divisions, but an axis of one must not recompile it."""
    rank = len(task.shape) - 1
    if any(operand.parameter and any(operand.strides[:-1]) for operand in task.present):
        return max(rank, 2)
    return 1 if rank == 1 else max(rank, _USUAL_RANK)


def _summing_teams(task: Task, resident: int) -> int:
    """As many as can run at once, or fewer where their parts would be a large share of the input."""
    most = min(resident, task.rows, max(task.rows // _ROWS_A_PART, _SMALL_SUMS // task.width))
    return max(most // task.period, 1) * task.period


def _arguments(template: str, *tree: Any) -> Arguments:
    return calling(f"templates.{template}", tree)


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
        return padded(strides.jumps(shape, ordered(outer, step * length)), _USUAL_RANK, 0)

    def view(operand: Operand) -> View:
        operand, step = operand.sliced(len(task.shape) - 1, start, stop), operand.strides[-1] * tiles.lanes
        return _view(loader, task, operand, tiles, jumps(operand.strides[:-1], step), step)

    room = View(count, jumps((0,) * (len(task.shape) - 1), -1), None, None, None, None, None)
    grid = _grid(shape, tiles)._replace(count=task.rows * ceil_div(count, length))
    operands = tuple(operand and view(operand) for operand in task.operands.values())
    return Sweep(ceil_div(grid.count * team, tiles.threads), grid, team.bit_length() - 1, room, operands)


def _grid(shape: Shape, tiles: Tiling, rank: int = _USUAL_RANK) -> Grid:
    spans = tuple(map(Divisor.of, padded(strides.spans(shape), max(rank - 1, 1), 1)))
    return Grid(math.prod(shape), len(shape), spans, Fixed(tiles.threads), Tag(tiles.runs))


def _team(loader: Loader, task: Task, tiles: Tiling) -> Team:
    form = Form(task.arithmetic.name, task.arithmetic.name, loader.capability)
    step = tiles.team * tiles.lanes
    return Team(
        threads=Fixed(tiles.team),
        lanes=Fixed(tiles.lanes),
        width=task.width,
        whole=Fixed((task.width - (tiles.segments - 1) * tiles.runs * step) // step * step),
        reciprocal=Real(1 / task.width, task.arithmetic),
        segments=tiles.segments if tiles.staged else Fixed(tiles.segments),
        by_segments=Divisor.of(tiles.segments) if tiles.segments > 1 else None,
        clustered=Fixed(tiles.clustered),
        staged=Fixed(tiles.staged),
        stage=Fixed(task.stage),
        totals=Address.of(task.totals) if task.totals else Fixed(0),
        rounds=Fixed(task.rounds),
        reach=Fixed(min(ceil_power(tiles.shares), WARP)),
        form=Tag(form._replace(space="shared")),
        totals_form=Tag(form),
        across=Fixed(tiles.across),
        queued=Fixed(tiles.queued),
        pooled=Fixed(
            any(tiles.lanes * x.dtype.itemsize != RUN_BYTES for x in filter(tiling.can_queue, task.inputs.values()))
        ),
    )


def _shared(task: Task, tiles: Tiling, inputs: Views) -> tuple[Views, Block]:
    """Lay out shared memory: the warps' shares of a round, and then each input's slots."""
    used = 2 * MAILBOX_BYTES + 2 * PLACES * tiles.shares * task.arithmetic.itemsize
    views = []
    for operand, view in zip(task.inputs.values(), inputs):
        if view and tiles.queued and tiling.can_queue(operand):
            nbytes, skews = tiles.slot_bytes(operand), -tiles.lanes * operand.dtype.itemsize % RUN_BYTES
            moves, form = ceil_div(nbytes, tiles.team * RUN_BYTES), view.form.value._replace(space="shared")
            view = view._replace(slots=Slots(Fixed(used), Fixed(nbytes), Fixed(skews), Tag(moves), Tag(form)))
            used += tiles.threads // tiles.team * SLOTS * nbytes
        views.append(view)
    return tuple(views), Block(tiles.threads, tiles.least_blocks, used, tiles.segments if tiles.clustered else 1)


def _row_view(loader: Loader, task: Task, operand: Operand, tiles: Tiling, rank: int) -> View:
    step = operand.strides[-1]
    jumps = padded(strides.jumps(operand.shape[:-1], operand.strides[:-1]), max(rank, 2), 0)
    if operand.parameter and rank == 1:
        jumps = Fixed(0), Fixed(0)
    return _view(loader, task, operand, tiles, jumps, Fixed(step) if step in (0, operand.dtype.itemsize) else step)


def _view(loader: Loader, task: Task, operand: Operand, tiles: Tiling, jumps: Any, step: Any) -> View:
    tiling.check_alignment(operand)
    uniform = operand.access in ("broadcast", "repeated")
    space: Space = "reused" if operand.parameter else "streamed"
    return View(
        address=Address.of(operand),
        jumps=jumps,
        step=step,
        repeat=Divisor.of(operand.repeat, task.width) if operand.access == "repeated" else None,
        depth=operand.depth,
        pitch=operand.pitch,
        form=Tag(Form(operand.dtype.name, task.arithmetic.name, loader.capability, tiles.lanes, uniform, space)),
    )
