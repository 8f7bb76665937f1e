"""The launches of row kernels."""

from typing import Any

from nkern import strides
from nkern.cuda import tiling
from nkern.cuda.kernels import Block, Loader
from nkern.cuda.records import MAILBOX_BYTES, PLACES, RUN_BYTES, SLOTS, WARP, Divisor, Form, Slots, Team, View
from nkern.cuda.tiling import Tiling
from nkern.cuda.views import USUAL_RANK, grid_of, template_call, view_of
from nkern.jit import arguments
from nkern.jit.arguments import Address, Arguments, Fixed, Function, Real, Tag, padded
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import LONGEST_CHAIN, Launch, Operand, Task

_SMALL_SUMS = 1 << 15  # Elements of partial sums that are allowed whatever the input's size.

Views = tuple[View | None, ...]


def prepare(loader: Loader, task: Task) -> tuple[Launch, int]:
    tiles, rank = tiling.for_rows(task, loader), _compiled_rank(task)

    def views(operands: Any, wanted: bool = True) -> Views:
        return tuple(_row_view(loader, task, item, tiles, rank) if item and wanted else None for item in operands)

    inputs, block = _shared(task, tiles, views(task.inputs.values()))
    outputs = views(task.outputs.values(), task.writing)
    sums, extras = views(task.sum_rows(), task.writing), arguments.extras(task)
    grid, team = grid_of(task.shape[:-1], tiles, rank)._replace(rank=Fixed(rank)), _team(loader, task, tiles)
    function, early = Function(task.kernel), [x for x in task.present if x.parameter and x.access == "contiguous"]

    def described(teams: int) -> Arguments:
        if any(sums):
            return template_call("run_summing_rows", grid, team, teams, function, inputs, outputs, sums, extras)
        ahead = teams if tiling.fetches_ahead(task, tiles) else None
        return template_call("run_rows", grid, team, ahead, function, inputs, outputs + sums, extras, early=early)

    kernel = loader.kernel(described(0).signature, block)
    side_by_side = tiles.threads // tiles.team
    teams = max(kernel.resident() * side_by_side // tiles.segments, 1)
    teams = _summing_teams(task, tiles, teams) if any(sums) else teams
    blocks = ceil_div(teams if any(sums) else task.rows, side_by_side) * tiles.segments
    return kernel.bind(blocks, described(teams)), ceil_div(teams // task.period, _merged(task, tiles))


def _compiled_rank(task: Task) -> int:
    """The axes that a kernel finds its row by. Each costs it divisions, but an axis of one must not recompile it."""
    rank = len(task.shape) - 1
    if any(operand.parameter and any(operand.strides[:-1]) for operand in task.present):
        return max(rank, 2)
    return 1 if rank == 1 else max(rank, USUAL_RANK)


def _summing_teams(task: Task, tiles: Tiling, resident: int) -> int:
    """Whole waves of as many as can run at once, or fewer where their parts would be a large share of the input."""
    waves = ceil_div(task.rows, resident * LONGEST_CHAIN)
    most = min(waves * resident, task.rows, max(task.most_parts, _SMALL_SUMS // task.width) * _merged(task, tiles))
    return max(most // task.period, 1) * task.period


def _merged(task: Task, tiles: Tiling) -> int:
    return max(WARP // tiles.team, 1) if task.summing and task.period == 1 else 1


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
        pooled=Fixed(any(tiles.lanes * x.dtype.itemsize != RUN_BYTES for x in tiling.queueable(task))),
        merged=Fixed(_merged(task, tiles)),
    )


def _shared(task: Task, tiles: Tiling, inputs: Views) -> tuple[Views, Block]:
    """Lay out shared memory: the warps' shares of a round, and then each input's slots."""
    used = 2 * MAILBOX_BYTES + 2 * PLACES * tiles.shares * task.arithmetic.itemsize
    views = []
    for operand, view in zip(task.inputs.values(), inputs):
        if operand and view and tiles.queued and operand in tiling.queueable(task):
            nbytes, skews = tiles.slot_bytes(operand), tiles.skews(operand)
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
    return view_of(loader, task, operand, tiles, jumps, Fixed(step) if step in (0, operand.dtype.itemsize) else step)
