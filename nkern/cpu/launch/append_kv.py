"""The launch that appends to a paged cache. A sequence is one thread's, which then counts its tokens."""

from nkern.cpu.launch.heads import batch_of, by_head, shares_of
from nkern.cpu.launch.operands import vector_lanes
from nkern.cpu.runtime.kernel import launch
from nkern.ir.attention import AppendTask
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const


def prepare(plan: Plan, task: AppendTask) -> None:
    lanes, shares = vector_lanes(plan.arithmetic), shares_of(task.count, task.k.size + task.v.size)
    batch = batch_of(task.k, task.k, task.v, task.sequences, task.paging, (0, 0))
    arrays = (by_head(x, plan.arithmetic) for x in (task.k, task.v, task.k_pages, task.v_pages))
    launch(plan, "kernels.attention.append.append_kv", (shares, batch, *arrays, Const(lanes)), lanes, shares.chunks)
