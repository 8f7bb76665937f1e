"""The launch of a token shift."""

from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.layouts import matrix, real_spec
from nkern.cuda.launch.sequences import CHANNEL_THREADS, batch_of, by_thread
from nkern.cuda.params.hardware import VECTOR_BYTES
from nkern.cuda.runtime.kernel import CudaDevice
from nkern.ir.plan import Plan
from nkern.ir.scan import ShiftTask
from nkern.jit.arguments import Const, Tag


def prepare(plan: Plan[CudaDevice], shift: ShiftTask) -> None:
    loader = plan.device.loader
    (tokens, width), operands = shift.x.shape, (shift.x, shift.state, shift.mix, shift.y)
    vec = widest_vec(VECTOR_BYTES // shift.x.dtype.itemsize, width, *operands)
    spec = real_spec(loader, shift.state.dtype, vec)
    x, state = (matrix(operand, spec, (1, 1)) for operand in operands[:2])
    mix, y = (operand and matrix(operand.permuted([1, 0, 2]), spec, (1, 1)) for operand in operands[2:])
    batch = batch_of(spec, shift.varlen, shift.varlen.marks, tokens, width // vec, CHANNEL_THREADS)
    shifts = Tag(tuple(range(shift.y.shape[0] if shift.y else 0)))
    tree = batch, Const(vec), x, state, mix, y, shifts, Const(shift.update)
    by_thread(plan, "kernels.shift.token_shift", tree, batch, shift.mix, shift.state)
