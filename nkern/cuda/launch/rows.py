"""The launches of row kernels."""

from typing import Any

from nkern.core import strides
from nkern.core.strides import ceil_div, ceil_power
from nkern.cuda.launch import tuning
from nkern.cuda.launch.fused import kernel_of
from nkern.cuda.launch.tuning import Tiling
from nkern.cuda.launch.views import USUAL_NDIM, grid_of, view_of
from nkern.cuda.params.hardware import MBARRIER_BYTES, VECTOR_BYTES, WARP
from nkern.cuda.params.views import PLACES, STAGES, AccessSpec, FastDivmod, RowGroup, Stages, View
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.task import LONGEST_CHAIN, RowTask
from nkern.jit import arguments
from nkern.jit.arguments import Address, Arguments, Const, Real, Tag, padded

_SMALL_SUMS = 1 << 15  # Elements of partial sums that are allowed whatever the input's size.

Views = tuple[View | None, ...]


def prefers_copy(task: RowTask, operand: Operand) -> bool:
    return False


def splits(plan: Plan[CudaDevice], task: RowTask) -> int:
    tiles = tuning.for_rows(task, plan.device.loader)
    return tiles.splits if tiles.multi_launch else 1


def prepare(plan: Plan[CudaDevice], task: RowTask) -> int:
    loader = plan.device.loader
    tiles, ndim = tuning.for_rows(task, loader), _compiled_ndim(task)
    if task.totals and task.writing and task.only_reduces:
        tiles = tuning.for_totals(tiles)

    def views(operands: Any, wanted: bool = True) -> Views:
        return tuple(_row_view(loader, task, item, tiles, ndim) if item and wanted else None for item in operands)

    inputs, block = _shared(task, tiles, views(task.inputs.values()))
    outputs = views(task.outputs.values(), task.writing)
    sums, extras = views(task.sum_rows(), task.writing), arguments.extras(task)
    grid, group = grid_of(task.shape[:-1], tiles, ndim)._replace(ndim=Const(ndim)), _row_group(loader, task, tiles)
    function, early = (
        kernel_of(task),
        [x for x in task.present if x.parameter and x.access == "contiguous"],
    )

    def described(groups: int) -> Arguments:
        if any(sums):
            return calling(
                "templates.rows.run_summing_rows", (grid, group, groups, function, inputs, outputs, sums, extras)
            )
        ahead = groups if tuning.fetches_ahead(task, tiles) else None
        return calling(
            "templates.rows.run_rows", (grid, group, ahead, function, inputs, outputs + sums, extras), early=early
        )

    kernel = loader.kernel(described(0).signature, block)
    side_by_side = tiles.threads // tiles.threads_per_row
    groups = max(kernel.resident() * side_by_side // tiles.splits, 1)
    groups = _summing_groups(task, tiles, groups) if any(sums) else groups
    blocks = ceil_div(groups if any(sums) else task.rows, side_by_side) * tiles.splits
    launch(plan, described(groups), block, blocks)
    return ceil_div(groups // task.period, _merged(task, tiles))


def _compiled_ndim(task: RowTask) -> int:
    """The axes that a kernel finds its row by. Each costs it divisions, but an axis of one must not recompile it."""
    ndim = len(task.shape) - 1
    if any(operand.parameter and any(operand.strides[:-1]) for operand in task.present):
        return max(ndim, 2)
    return 1 if ndim == 1 else max(ndim, USUAL_NDIM)


def _summing_groups(task: RowTask, tiles: Tiling, resident: int) -> int:
    """Whole waves of as many as can run at once, or fewer where their partials would be a large share of the input."""
    waves = ceil_div(task.rows, resident * LONGEST_CHAIN)
    most = min(waves * resident, task.rows, max(task.most_partials, _SMALL_SUMS // task.width) * _merged(task, tiles))
    return max(most // task.period, 1) * task.period


def _merged(task: RowTask, tiles: Tiling) -> int:
    return max(WARP // tiles.threads_per_row, 1) if task.summing and task.period == 1 else 1


def _row_group(loader: Loader, task: RowTask, tiles: Tiling) -> RowGroup:
    spec = AccessSpec(task.arithmetic.name, task.arithmetic.name, loader.capability)
    step = tiles.threads_per_row * tiles.vec
    return RowGroup(
        threads=Const(tiles.threads_per_row),
        vec=Const(tiles.vec),
        width=task.width,
        whole=Const((task.width - (tiles.splits - 1) * tiles.vecs_per_thread * step) // step * step),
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
        merged=Const(_merged(task, tiles)),
    )


def _shared(task: RowTask, tiles: Tiling, inputs: Views) -> tuple[Views, Block]:
    """Lay out shared memory: the warps' shares of a pass, and then each input's stages."""
    used = 2 * MBARRIER_BYTES + 2 * PLACES * tiles.shares * task.arithmetic.itemsize
    views = []
    for operand, view in zip(task.inputs.values(), inputs):
        if operand and view and tiles.queued and operand in tuning.queueable(task):
            nbytes, misalignments = tiles.stage_bytes(operand), tiles.misalignments(operand)
            moves, spec = (
                ceil_div(nbytes, tiles.threads_per_row * VECTOR_BYTES),
                view.spec.value._replace(space="shared"),
            )
            view = view._replace(stages=Stages(Const(used), Const(nbytes), Const(misalignments), Tag(moves), Tag(spec)))
            used += tiles.threads // tiles.threads_per_row * STAGES * nbytes
        views.append(view)
    return tuple(views), Block(tiles.threads, tiles.min_blocks_per_sm, used, tiles.splits if tiles.clustered else 1)


def _row_view(loader: Loader, task: RowTask, operand: Operand, tiles: Tiling, ndim: int) -> View:
    step = operand.strides[-1]
    jumps = padded(strides.jumps(operand.shape[:-1], operand.strides[:-1]), max(ndim, 2), 0)
    if operand.parameter and ndim == 1:
        jumps = Const(0), Const(0)
    return view_of(loader, task, operand, tiles, jumps, Const(step) if step in (0, operand.dtype.itemsize) else step)
