"""The launch of reductions down columns."""

from nkern.core.strides import ceil_div
from nkern.cuda.launch import tuning
from nkern.cuda.launch.layouts import real_spec
from nkern.cuda.launch.map import sweep_of
from nkern.cuda.params.views import ColumnReduction
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.plan import Plan
from nkern.ir.task import ReduceTask
from nkern.jit import arguments
from nkern.jit.arguments import Const, Function, Tag


def prepare(plan: Plan[CudaDevice], whole: ReduceTask) -> None:
    """They share a launch, which is most of what a small one costs."""
    loader = plan.device.loader
    reductions, blocks, shared_bytes = [], 0, 0
    for task in whole.maps:
        tiles = tuning.for_reduction(task, loader.multiprocessors)
        sweep = sweep_of(loader, task, 0, task.width, tiles, group=1)
        sweep = sweep._replace(blocks=ceil_div(sweep.grid.count * tiles.threads_per_row, tiles.threads))
        spec = real_spec(loader, task.arithmetic, tiles.vec)._replace(space="shared")
        x, y = sweep.operands
        sweep = sweep._replace(operands=(x, y._replace(spec=Tag(y.spec.value._replace(vec=1)))))
        splits = Const(tiles.threads_per_row)
        reductions.append(ColumnReduction(sweep, blocks, splits, Tag(spec), Tag(spec._replace(vec=1))))
        blocks += sweep.blocks
        shared_bytes = max(shared_bytes, tiles.threads * tiles.vec * task.arithmetic.itemsize)
    tree = tuple(reductions), Function(f"kernels.{task.kernel}"), arguments.extras(task)
    call = calling("templates.map.run_reductions", tree, waits=not sweep.waits.value)
    launch(plan, call, Block(tiles.threads, shared_bytes=shared_bytes), blocks)
