"""The launches of the time mixes' gradients: with heads, two scans and then the template of chunks."""

from nkern.cuda.launch.chunks import memory_for, over_chunks
from nkern.cuda.launch.segments import Scans
from nkern.cuda.launch.time_mix import by_channel, scan_channels
from nkern.cuda.params.scan import CHUNK, Share, States
from nkern.cuda.runtime.kernel import CudaDevice
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixBwdTask
from nkern.jit.arguments import Const


def prepare(plan: Plan[CudaDevice], task: TimeMixBwdTask) -> None:
    (_channels if task.version == 4 else _heads)(plan, task)


def _channels(plan: Plan[CudaDevice], task: TimeMixBwdTask) -> None:
    checkpoints = plan.scratch((3 * task.varlen.chunks(CHUNK), task.state.shape[2]), task.arithmetic)
    inputs = [*(task.inputs[name] for name in ("k", "v", "r")), task.grad]
    outputs = tuple(Share(by_channel(plan, x), None, Const(number)) for number, x in enumerate(task.gradients.values()))
    scan_channels(plan, "time_mix_v4_bwd", task, inputs, by_channel(plan, checkpoints), outputs)


def _heads(plan: Plan[CudaDevice], task: TimeMixBwdTask) -> None:
    version, varlen, v = task.version, task.varlen, task.inputs["v"]
    z, d_z = ([plan.scratch(v.shape, task.arithmetic)] if version == 7 else [] for _ in range(2))
    values = [v, *z, task.grad, *d_z]
    memory = memory_for(plan.device.loader, task.arithmetic, values)
    shape, scans = (varlen.chunks(memory.interval), *task.state.shape[1:]), Scans(plan, task, memory.interval)
    checkpoints = [plan.scratch(shape, task.arithmetic) for _ in range(2)]

    scans.scan("state", {"v": v} | task.state_inputs, z, States(task.state, None, checkpoints[0]))
    inputs = {"grad": task.grad} | {name: operand for name, operand in task.inputs.items() if name != "v"}
    outputs = [task.gradients["v"], *d_z]
    states = States(task.d_state, task.d_state, checkpoints[1])
    scans.scan("d_state", inputs, outputs, states, backwards=True)
    over_chunks(plan, task, memory, checkpoints)
