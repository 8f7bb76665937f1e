"""The launch of a token shift's gradient."""

from nkern.core.strides import ceil_div
from nkern.cpu.launch import operands
from nkern.cpu.launch.views import CHUNK
from nkern.cpu.params.rows import Grid
from nkern.cpu.runtime import threads
from nkern.cpu.runtime.kernel import launch
from nkern.ir.plan import Plan
from nkern.ir.scan import ShiftBwdTask
from nkern.jit.arguments import Const


def prepare(plan: Plan, task: ShiftBwdTask) -> None:
    (tokens, width), lanes = task.inputs["x"].shape, operands.vector_lanes(plan.arithmetic)
    share = ceil_div(tokens, threads.worth(tokens * width // CHUNK))
    lines = (tuple(operands.matrices(x, lanes) for x in group.values()) for group in (task.inputs, task.outputs))
    tree = Grid(tokens, width, None, Const(lanes), share), operands.batch_of(task.varlen), *lines
    launch(plan, "kernels.shift.token_shift_bwd", tree, lanes, ceil_div(tokens, share))
