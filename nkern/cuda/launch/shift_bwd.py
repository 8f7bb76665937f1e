"""The launch of a token shift's gradient."""

from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.layouts import matrix, real_spec
from nkern.cuda.launch.sequences import CHANNEL_THREADS, batch_of, by_thread
from nkern.cuda.params.hardware import VECTOR_BYTES
from nkern.cuda.runtime.kernel import CudaDevice
from nkern.ir.plan import Plan
from nkern.ir.scan import ShiftBwdTask
from nkern.jit.arguments import Const


def prepare(plan: Plan[CudaDevice], task: ShiftBwdTask) -> None:
    inputs, outputs, x = task.inputs.values(), task.outputs.values(), task.inputs["x"]
    tokens, width = x.shape
    vec = widest_vec(VECTOR_BYTES // x.dtype.itemsize, width, *inputs, *outputs)
    spec = real_spec(plan.device.loader, plan.arithmetic, vec)
    batch = batch_of(spec, task.varlen, task.varlen.marks, tokens, width // vec, CHANNEL_THREADS)
    matrices = (tuple(matrix(operand, spec, (1, 1)) for operand in group) for group in (inputs, outputs))
    by_thread(plan, "kernels.shift.token_shift_bwd", (batch, Const(vec), *matrices), batch)
