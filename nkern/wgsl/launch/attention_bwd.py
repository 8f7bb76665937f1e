"""Steps for attention's gradients. Each has a pass of its own, so that nothing is added across workgroups."""

from dataclasses import replace

from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.ir.attention import AttentionGradientTask
from nkern.ir.operand import Operands
from nkern.ir.plan import Plan
from nkern.wgsl.launch.heads import Batch, pieces, tiled
from nkern.wgsl.runtime.gpu import WebGpu

_DELTA_THREADS = 64
_INPUTS = {"d_q": "q k v grad lse delta", "d_k": "q k v grad lse delta", "d_v": "q k grad lse"}


def prepare(plan: Plan[WebGpu], task: AttentionGradientTask) -> None:
    arrays: Operands = {name: getattr(task, name) for name in ("q", "k", "v", "y", "grad", *_INPUTS)}
    statistics = {"lse": task.lse, "grad_lse": task.grad_lse, "delta": plan.scratch(task.lse.shape, FLOAT32)}
    arrays |= {name: x and x.unsqueezed() for name, x in statistics.items()}
    for batch in pieces(plan, Batch.scored(arrays, task.sequences, None, task.scores), "d_q d_k d_v delta"):
        rows, dense = batch["delta"].size, Batch(batch.arrays, None)
        operands = dense.operands("grad y grad_lse"), dense.operands("delta")
        steps = [replace(dense.step(plan, "delta", *operands, ceil_div(rows, _DELTA_THREADS)), shape=(rows, 1))]
        steps += [step for result, inputs in _INPUTS.items() for step in tiled(plan, batch, result, inputs)]
        plan.device.launch(plan, steps)
