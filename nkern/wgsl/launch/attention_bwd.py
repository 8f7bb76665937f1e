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
_INPUTS = {"d_q": "q k v grad statistics", "d_k": "q k v grad statistics", "d_v": "q k grad statistics"}


def prepare(plan: Plan[WebGpu], task: AttentionGradientTask) -> None:
    arrays: Operands = {name: getattr(task, name) for name in ("q", "k", "v", "y", "grad", *_INPUTS)}
    arrays |= {"lse": task.lse.unsqueezed(), "grad_lse": task.grad_lse and task.grad_lse.unsqueezed()}
    arrays["statistics"] = plan.scratch((*task.lse.shape, 2), FLOAT32)  # In one binding, as a shader has only eight.
    for piece in pieces(plan, Batch.scored(arrays, task.sequences, None, task.scores), "d_q d_k d_v statistics"):
        both = piece["statistics"]
        halves: Operands = {
            name: both.sliced(3, i, i + 1).stepping(3).unsqueezed() for i, name in enumerate(("kept_lse", "delta"))
        }
        dense, rows = Batch(piece.arrays, None), piece["lse"].size
        saved, groups = dense.operands("grad y lse grad_lse"), ceil_div(rows, _DELTA_THREADS)
        first = dense.step("delta", saved, halves, groups, threads=_DELTA_THREADS)
        batch = replace(piece, arrays=piece.arrays | {"statistics": both.stepping(3).unsqueezed()})
        steps = [step for result, inputs in _INPUTS.items() for step in tiled(plan, batch, result, inputs)]
        plan.device.launch(plan, [replace(first, shape=(rows, 1)), *steps])
