"""The launch of a token shift."""

from nkern.cpu.launch import operands
from nkern.cpu.launch.operands import batch_of, vector_lanes
from nkern.cpu.launch.views import CHUNK, rows_by_thread
from nkern.cpu.runtime.kernel import launch
from nkern.ir.plan import Plan
from nkern.ir.scan import ShiftTask


def prepare(plan: Plan, shift: ShiftTask) -> None:
    (tokens, width), lanes = shift.x.shape, vector_lanes(shift.state.dtype)
    size = shift.y.size if shift.y else shift.varlen.count * width
    grid, chunks = rows_by_thread(tokens, width, lanes, size // CHUNK)
    x, state = (operands.matrices(operand, lanes) for operand in (shift.x, shift.state))
    mix, y = (
        operand and operands.matrices(operand, lanes)._replace(jumps=operand.strides[:2], extra_size=operand.shape[0])
        for operand in (shift.mix, shift.y)
    )
    tree = grid, batch_of(shift.varlen), x, state, mix, y, int(shift.update)
    launch(plan, "kernels.shift.token_shift", tree, lanes, chunks)
