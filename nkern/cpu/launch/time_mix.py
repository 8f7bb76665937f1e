"""Shares a time mix among threads."""

from nkern.core.strides import ceil_div, ceil_power
from nkern.cpu.kernels import time_mix
from nkern.cpu.launch import operands
from nkern.cpu.launch.operands import batch_of, vector_lanes
from nkern.cpu.launch.views import CHUNK
from nkern.cpu.params.rows import Line
from nkern.cpu.params.scan import Heads
from nkern.cpu.runtime import threads
from nkern.cpu.runtime.kernel import launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import LARGEST_HEAD, TimeMixTask
from nkern.jit.arguments import Const, Function, Tag

_V4_HEAD = 256  # Version 4's channels are independent. So many make runs long enough to stream.


def prepare(plan: Plan, scan: TimeMixTask) -> None:
    by_token, state, channels = [*scan.inputs.values(), scan.y], scan.state, scan.y.size // scan.varlen.tokens
    if scan.version == 4:
        count = ceil_div(channels, _V4_HEAD)
        by_token = [operand.split(1, count, _V4_HEAD) for operand in by_token]
        state = state.split(2, count, _V4_HEAD).permuted([0, 2, 1, 3])
    _, count, rows, size = state.shape
    lanes = min(vector_lanes(scan.arithmetic), max(ceil_power(size), 16))
    items = count * scan.varlen.count
    share = ceil_div(items, threads.worth(scan.y.size * rows // CHUNK))
    chunks = ceil_div(items, share)

    def line(operand: Operand, pitch: int) -> Line:
        found = operands.matrices(operand, lanes)
        spec = found.spec.value._replace(padded=size % lanes == channels % lanes == 0)
        return found._replace(jumps=operand.strides[:2], pitch=pitch, spec=Tag(spec))

    scratch = plan.scratch((chunks, len(time_mix.SCRATCH_ROWS), LARGEST_HEAD), scan.arithmetic)
    tree = (
        batch_of(scan.varlen),
        Heads(count, size, channels, Const(lanes), share),
        Function(f"kernels.time_mix.time_mix_v{scan.version}"),
        tuple(line(operand, operand.strides[0]) for operand in by_token),
        line(state, state.strides[2]),
        (operands.scratch(scratch, lanes), operands.scratch(scratch, lanes, "broadcast")),
    )
    launch(plan, "templates.sequences.run_scan", tree, lanes, chunks)
