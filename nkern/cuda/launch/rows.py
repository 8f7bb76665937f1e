"""The launches of row kernels."""

from collections.abc import Callable
from functools import partial

from nkern.core import strides, symbolic
from nkern.core.strides import ceil_div, ceil_power
from nkern.cuda.launch import alignment, sums, tuning
from nkern.cuda.launch.fused import kernel_of
from nkern.cuda.launch.layouts import real_spec
from nkern.cuda.launch.tuning import Tiling
from nkern.cuda.launch.views import USUAL_NDIM, grid_of, view_of
from nkern.cuda.params.hardware import MBARRIER_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP
from nkern.cuda.params.views import PLACES, STAGES, FastDivmod, Patches, RowGroup, Stages, View
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.task import RowTask
from nkern.jit import arguments
from nkern.jit.arguments import Address, Arguments, Const, Function, Real, Tag, padded

Views = tuple[View | None, ...]

_WIDEST_FOLDED_ROW = 1 << 18


def prefers_copy(task: RowTask, operand: Operand) -> bool:
    """Writing odd scraps of sectors takes longer than a copy."""
    if operand.access != "folded":
        return False
    run_bytes = task.width // operand.repeat * operand.dtype.itemsize
    is_scrap = operand in task.outputs.values() and run_bytes < SECTOR_BYTES and 2 * run_bytes != SECTOR_BYTES
    return is_scrap or task.width > _WIDEST_FOLDED_ROW


def splits(plan: Plan[CudaDevice], task: RowTask) -> int:
    tiles = tuning.for_rows(task, plan.device.loader)
    return tiles.splits if tiles.multi_launch else 1


def prepare(plan: Plan[CudaDevice], task: RowTask) -> int | None:
    loader = plan.device.loader
    tiles, ndim = tuning.for_rows(task, loader), _compiled_ndim(task)
    if task.totals and task.writing and task.only_reduces:
        tiles = tuning.for_totals(tiles)

    view = partial(_row_view, loader, task, tiles, ndim)
    inputs, block = _shared(task, tiles, tuple(view(x) if x else None for x in task.inputs.values()))
    outputs = tuple(view(y) if y and task.writing else None for y in task.outputs.values())
    outlets, extras = sums.outlets(task, tiles, view), arguments.extras(task)
    grid = grid_of(task.shape[:-1], tiles, ndim)._replace(ndim=Const(ndim))
    group, function = _row_group(loader, task, tiles, view), kernel_of(task)

    def described(groups: int, finishes: bool = False) -> Arguments:
        if any(outlets):
            tree = grid, group, groups, int(finishes), function, inputs, outputs, outlets, extras
            return calling("templates.rows.run_summing_rows", tree)
        ahead = groups if tuning.fetches_ahead(task, tiles) else None
        early = [x for x in task.present if x.parameter and x.access == "contiguous"]
        given = grid, group, ahead, function, inputs, outputs + outlets, extras
        return calling("templates.rows.run_rows", given, early=early)

    kernel = loader.kernel(described(0).signature, block)
    side_by_side = tiles.threads // tiles.threads_per_row
    groups = max(kernel.resident() * side_by_side // tiles.splits, 1)
    if not any(outlets):
        launch(plan, described(groups), block, ceil_div(task.rows, side_by_side) * tiles.splits)
        return 0
    groups = sums.row_groups(task, tiles, groups)
    partials = ceil_div(groups // task.period, sums.merged(task, tiles))
    finishes = sums.can_finish(task, tiles) and partials == 1
    launch(plan, described(groups, finishes), block, ceil_div(groups, side_by_side) * tiles.splits)
    return None if finishes else partials


def _compiled_ndim(task: RowTask) -> int:
    """The axes that a kernel finds its row by. Each costs it divisions, but an axis of one must not recompile it."""
    ndim = len(task.shape) - 1
    if any(operand.parameter and any(operand.strides[:-1]) for operand in task.present):
        return max(ndim, 2)
    return 1 if ndim == 1 else max(ndim, USUAL_NDIM)


def _row_group(loader: Loader, task: RowTask, tiles: Tiling, view: Callable[[Operand], View]) -> RowGroup:
    spec = real_spec(loader, task.arithmetic)
    columns, layout, least = _columns(task, tiles, view)
    length = tiles.vecs_per_thread * tiles.threads_per_row * tiles.vec
    abreast = tiles.splits if tiles.ragged and tiles.clustered else 1
    step = abreast * tiles.threads_per_row * tiles.vec
    return RowGroup(
        threads=Const(tiles.threads_per_row),
        vec=Const(tiles.vec),
        width=task.width,
        length=Const(length),
        step=Const(step),
        columns=Function(f"templates.columns.{columns}"),
        layout=layout,
        ragged=Const(tiles.ragged),
        whole=Const((least - (tiles.splits - abreast) * length) // step * step),
        reciprocal=Real(1 / task.width, task.arithmetic),
        splits=tiles.splits if tiles.multi_launch else Const(tiles.splits),
        by_splits=FastDivmod.of(tiles.splits) if tiles.splits > 1 else None,
        clustered=Const(tiles.clustered),
        multi_launch=Const(task.totals is not None),
        current_pass=Const(task.current_pass),
        totals=Address.of(task.totals) if task.totals else Const(0),
        all_splits=task.totals.shape[2] if task.totals else Const(0),
        passes=Const(task.passes),
        reach=Const(min(ceil_power(tiles.shares), WARP)),
        spec=Tag(spec._replace(space="shared")),
        totals_spec=Tag(spec),
        across=Const(tiles.across),
        queued=Const(tiles.queued),
        pooled=Const(any(tiles.vec * x.dtype.itemsize != VECTOR_BYTES for x in tuning.queueable(task))),
        merged=Const(sums.merged(task, tiles)),
    )


def _columns(task: RowTask, tiles: Tiling, view: Callable[[Operand], View]) -> tuple[str, View | Patches | None, int]:
    """How a row's columns go to its threads, and the fewest of them that are in whole vectors."""
    if tiles.ragged:
        return "ragged", view(alignment.anchor_of(task)), task.width - 4 * tiles.vec
    if tiles.height:
        line = task.line
        down, abreast = task.width // line // tiles.height, symbolic.gcd(2, line // tiles.vec)  # For whole sectors.
        patches = Patches(line, Const(tiles.height), Const(abreast), down, FastDivmod.of(down, task.width))
        return "in_patches", patches, task.width
    return "in_order", None, task.width


def _shared(task: RowTask, tiles: Tiling, inputs: Views) -> tuple[Views, Block]:
    """Lay out shared memory: the warps' shares of a pass, and then each input's stages."""
    used = 2 * MBARRIER_BYTES + 2 * PLACES * tiles.shares * task.arithmetic.itemsize
    views = []
    for operand, view in zip(task.inputs.values(), inputs):
        if operand and view and tiles.queued and operand in tuning.queueable(task):
            nbytes, misalignments = tiles.stage_bytes(operand), tiles.misalignments(operand)
            moves = ceil_div(nbytes, tiles.threads_per_row * VECTOR_BYTES)
            spec = view.spec.value._replace(space="shared")
            view = view._replace(stages=Stages(Const(used), Const(nbytes), Const(misalignments), Tag(moves), Tag(spec)))
            used += tiles.threads // tiles.threads_per_row * STAGES * nbytes
        views.append(view)
    return tuple(views), Block(tiles.threads, tiles.min_blocks_per_sm, used, tiles.splits if tiles.clustered else 1)


def _row_view(loader: Loader, task: RowTask, tiles: Tiling, ndim: int, operand: Operand) -> View:
    step = operand.strides[-1]
    jumps = padded(strides.jumps(operand.shape[:-1], operand.strides[:-1]), max(ndim, 2), 0)
    if operand.parameter and ndim == 1:
        jumps = Const(0), Const(0)
    view = view_of(loader, task, operand, tiles, jumps, Const(step) if step in (0, operand.dtype.itemsize) else step)
    spec = view.spec.value
    if operand.access == "folded":
        view = view._replace(step=step - operand.repeat * view.pitch, slope=view.pitch)
        spec = spec._replace(height=tiles.height)
    elif tiles.ragged:
        is_whole = operand.access == "broadcast" or alignment.is_in_phase(operand, task, tiles.vec)
        skewed = not is_whole and _can_skew(operand)
        spec = spec._replace(vec=1, run=tiles.vec if is_whole or skewed else 1, skewed=skewed)
    return view._replace(spec=Tag(spec))


def _can_skew(operand: Operand) -> bool:
    """A skewed weight is read even for rows that do not exist, so all must have the same."""
    is_shared = not (operand.parameter and any(operand.strides[:-1]))
    return operand.access == "contiguous" and operand.dtype.itemsize <= 4 and is_shared
