"""Steps for the token shift's gradient."""

from nkern.core.strides import ceil_div
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.scan import ShiftBwdTask
from nkern.wgsl.launch.factors import Interval, box_of
from nkern.wgsl.launch.groups import bound, groups
from nkern.wgsl.launch.sequences import COLUMN_THREADS, numbers_of, slot_count, with_axis
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.gpu import WebGpu


def prepare(plan: Plan[WebGpu], task: ShiftBwdTask) -> None:
    varlen, (tokens, width), slots = task.varlen, task.inputs["x"].shape, slot_count(task.varlen, task.inputs["state"])
    constants = {"threads": COLUMN_THREADS}

    def part(name: str, whole: Operand, group: Interval) -> Operand:
        is_state, is_output = name.endswith("state"), name in task.outputs
        found = whole.sliced(0, 0, slots if is_state else tokens).sliced(1, *group)
        found = with_axis(bound(plan, found, read=is_state or not is_output, written=is_output), 1)
        return with_axis(found, int(is_state))

    for group in groups(plan, varlen, width, QUAD, max(tokens, slots) * plan.arithmetic.itemsize):
        inputs: Operands = {name: part(name, operand, group) for name, operand in task.inputs.items()}
        outputs: Operands = {name: part(name, operand, group) for name, operand in task.outputs.items()}
        numbers, shape = numbers_of(varlen, box_of((1, tokens, slots, 1, 1, group.size))), (tokens, group.size)
        workgroups = ceil_div(tokens * ceil_div(group.size, QUAD), COLUMN_THREADS)
        inputs["marks"] = varlen.marks
        step = Step("shift_bwd", constants, shape, inputs, outputs, numbers, workgroups, short_quads=False)
        plan.device.launch(plan, [step])
