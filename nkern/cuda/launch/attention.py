"""The launches of attention's forward pass, and of the merge of its splits."""

from nkern.core.polynomials import LOG2_E
from nkern.core.strides import ceil_div
from nkern.cuda.launch import attention_tuning as tuning
from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.attention_layouts import Layouts
from nkern.cuda.launch.attention_sm90 import counters, launch_sm90
from nkern.cuda.launch.attention_staging import launch_staged, staged
from nkern.cuda.launch.layouts import axis_layout, matrix, radix
from nkern.cuda.params.attention import MERGE_LANES, Merge, Results
from nkern.cuda.params.hardware import SECTOR_BYTES, WARP
from nkern.cuda.params.layout import Matrix, ThreadLayout
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.attention import AttentionTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const

_MERGE_THREADS, _MERGE_VEC, _MERGE_LOADS = 128, 4, 16


def prepare(plan: Plan[CudaDevice], task: AttentionTask) -> None:
    loader = plan.device.loader
    tiles = tuning.for_forward(task, loader)
    kernel = Layouts(task, loader, tiles, stacked=tiles.engine != "sm90")
    splits = tuning.splits_for(task, tiles, kernel.work_tiles, loader)
    if splits > 1:
        _split(plan, task, kernel, splits)
        return
    results = Results(kernel.result(task.y), task.lse and kernel.statistic(task.lse), None, None)
    if tiles.engine == "sm90":
        (counter,) = counters(plan, kernel)
        launch_sm90(plan, kernel, counter, "forward_sm90.forward", (task.q,), (task.k, task.v), (results,))
    else:
        _forward(plan, task, kernel, results, None)


def _forward(
    plan: Plan[CudaDevice], task: AttentionTask, kernel: Layouts, results: Results, splits: int | None
) -> None:
    given = *staged(kernel, (task.q,), (task.k, task.v)), results
    launch_staged(plan, kernel, "forward.run_forward", kernel.schedule(splits, task.paging), given)


def _split(plan: Plan[CudaDevice], task: AttentionTask, kernel: Layouts, splits: int) -> None:
    """Each split leaves a row of its y, and after that its peak and its mass."""
    width = kernel.tiles.padded(task.y)
    every = plan.scratch((*task.y.shape[:3], splits, width + SECTOR_BYTES // task.arithmetic.itemsize), task.arithmetic)
    parts, peaks, masses = (every.sliced(4, *span) for span in [(0, width), (width, width + 1), (width + 1, width + 2)])
    peak, mass = (kernel.statistic(each.stepping(4).stepping(3)) for each in (peaks, masses))
    _forward(plan, task, kernel, Results(kernel.result(parts.stepping(3)), None, peak, mass), splits)
    _merge(plan, task, kernel, parts, peaks, masses)


def _merge(
    plan: Plan[CudaDevice], task: AttentionTask, kernel: Layouts, parts: Operand, peaks: Operand, masses: Operand
) -> None:
    def by_query(operand: Operand, vec: int) -> Matrix:
        return matrix(operand, kernel.spec._replace(vec=vec))._replace(jumps=operand.strides[:3])

    def one_row(operand: Operand) -> Operand:
        return operand.split(3, 1, operand.shape[3])

    (batches, tokens, heads, width), span = task.y.shape, WARP // MERGE_LANES * _MERGE_VEC
    chunks, vec = ceil_div(width, span), widest_vec(_MERGE_VEC, width, task.y)
    columns = [(MERGE_LANES, WARP // MERGE_LANES, _MERGE_VEC)]
    splits = axis_layout([(1, MERGE_LANES, 1)], range(0, _MERGE_LOADS * MERGE_LANES, MERGE_LANES))
    count = batches * tokens * heads * chunks
    merge = Merge(
        count=count,
        chunks=radix(chunks),
        heads=radix(heads),
        tokens=radix(tokens),
        span=Const(span),
        threads=Const(_MERGE_THREADS),
        splits=parts.shape[3],
        layout=ThreadLayout(splits, axis_layout(columns)),
        stored=axis_layout(columns, range(0, _MERGE_VEC, vec)),
        factor=kernel.real(kernel.unit * LOG2_E),
        unit=kernel.real(kernel.unit),
    )
    merged = by_query(one_row(task.y), vec), task.lse and by_query(one_row(task.lse.unsqueezed()), 1)
    matrices = by_query(parts, _MERGE_VEC), by_query(peaks, 1), by_query(masses, 1), *merged
    call = calling("templates.attention.merge.run_merge", (merge, matrices))
    launch(plan, call, Block(_MERGE_THREADS), ceil_div(count * WARP, _MERGE_THREADS))
