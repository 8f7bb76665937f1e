"""Steps that append to a paged cache."""

import math
from dataclasses import replace

from nkern.core.strides import ceil_div
from nkern.ir.attention import AppendTask
from nkern.ir.operand import Operands
from nkern.ir.plan import Plan
from nkern.wgsl.launch.heads import Batch, pieces
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.gpu import WebGpu

_THREADS = 64


def prepare(plan: Plan[WebGpu], task: AppendTask) -> None:
    def step(batch: Batch, inputs: str, outputs: str, threads: int) -> Step:
        operands, groups = (batch.operands(inputs), batch.operands(outputs)), ceil_div(threads, _THREADS)
        found = batch.step("append_kv", *operands, groups, threads=_THREADS, turns=0, value_turns=0)
        return replace(found, shape=(threads, 1), numbers=found.numbers | {"quads": quads})

    quads = ceil_div(max(task.k.shape[3], task.v.shape[3]), QUAD)
    arrays: Operands = {"new_k": task.k, "new_v": task.v, "k": task.k_pages, "v": task.v_pages}
    whole = Batch(arrays, task.sequences, task.paging)
    for batch in pieces(plan, whole, ""):
        threads = math.prod(batch["new_k"].shape[:3]) * quads
        plan.device.launch(plan, [step(batch, "new_k new_v sequences table lengths", "k v", threads)])
    plan.device.launch(plan, [step(whole, "sequences", "lengths", task.count)])
