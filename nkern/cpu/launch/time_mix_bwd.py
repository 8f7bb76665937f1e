"""The launch of a time mix's gradients."""

from collections.abc import Iterable

from nkern.core.strides import ceil_div
from nkern.cpu.launch import operands
from nkern.cpu.launch.time_mix import ByHead
from nkern.cpu.params.rows import AccessSpec, Line
from nkern.cpu.params.scan import CHECKPOINT, NOTES, Replay
from nkern.cpu.runtime.kernel import launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixBwdTask
from nkern.jit.arguments import Const, Function, Tag


def prepare(plan: Plan, task: TimeMixBwdTask) -> None:
    cut, token_rows = ByHead(task), len(task.inputs) + 1 + NOTES

    def scratch(count: int, rows: int) -> Line:
        width = ceil_div(cut.heads.size, cut.lanes) * cut.lanes
        return operands.scratch(plan.scratch((count, rows, width), task.arithmetic), cut.lanes)

    def numbered(arrays: dict[str, Operand], names: Iterable[str]) -> tuple[tuple[Line, Const], ...]:
        return tuple((cut.tokens(arrays[name]), Const(list(arrays).index(name))) for name in names)

    inputs = task.inputs | {"grad": task.grad}
    narrow, real = min(operands.register_lanes(task.arithmetic), cut.lanes), task.arithmetic.name
    work = Replay(
        rows=cut.rows,
        states=scratch(cut.chunks, (CHECKPOINT + 2) * cut.rows),
        tokens=scratch(cut.chunks, (CHECKPOINT + 1) * token_rows),
        token_rows=operands.unrolled(token_rows),
        checkpoints=scratch(min(cut.chunks, cut.heads.count), task.varlen.chunks(CHECKPOINT) * cut.rows),
        register=(Const(narrow), Tag(AccessSpec(real, "contiguous", narrow, real, padded=True))),
    )
    tree = (
        operands.batch_of(task.varlen),
        cut.heads,
        *(Function(f"kernels.time_mix.{name}_v{task.version}") for name in ("state", "gradients")),
        (
            numbered(inputs, task.state_inputs),
            numbered(inputs, (name for name in inputs if name not in task.state_inputs)),
        ),
        numbered(task.gradients, task.gradients),
        (cut.state(task.state), task.d_state and cut.state(task.d_state)),
        work,
    )
    launch(plan, "templates.replay.run_replay", tree, cut.lanes, cut.chunks)
