"""The launch of a token shift's gradient."""

from nkern.cpu.launch import operands
from nkern.cpu.launch.views import CHUNK, rows_by_thread
from nkern.cpu.runtime.kernel import launch
from nkern.ir.plan import Plan
from nkern.ir.scan import ShiftBwdTask


def prepare(plan: Plan, task: ShiftBwdTask) -> None:
    (tokens, width), lanes = task.inputs["x"].shape, operands.vector_lanes(plan.arithmetic)
    grid, chunks = rows_by_thread(tokens, width, lanes, tokens * width // CHUNK)
    lines = (tuple(operands.matrices(x, lanes) for x in group.values()) for group in (task.inputs, task.outputs))
    tree = grid, operands.batch_of(task.varlen), *lines
    launch(plan, "kernels.shift.token_shift_bwd", tree, lanes, chunks)
