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
from nkern.ir.scan import LARGEST_HEAD, TimeMixBwdTask, TimeMixTask
from nkern.jit.arguments import Const, Function, Tag

_V4_HEAD = 256  # Version 4's channels are independent. So many make runs long enough to stream.


class ByHead:
    """A time mix's operands as Lines, and how its pairs of a head and a sequence divide into `chunks`."""

    def __init__(self, scan: TimeMixTask | TimeMixBwdTask) -> None:
        self.is_v4, tokens = scan.version == 4, scan.inputs["r"]
        channels = tokens.size // scan.varlen.tokens
        count, self.rows, size = (ceil_div(channels, _V4_HEAD), 3, _V4_HEAD) if self.is_v4 else scan.state.shape[1:]
        self.lanes, items = min(vector_lanes(scan.arithmetic), max(ceil_power(size), 16)), count * scan.varlen.count
        share = ceil_div(items, threads.worth(scan.varlen.tokens * channels * self.rows // CHUNK))
        self.heads, self.chunks = Heads(count, size, channels, Const(self.lanes), share), ceil_div(items, share)

    def tokens(self, operand: Operand) -> Line:
        return self._line(operand.split(1, self.heads.count, _V4_HEAD) if self.is_v4 else operand, 0)

    def state(self, operand: Operand) -> Line:
        state = operand.split(2, self.heads.count, _V4_HEAD).permuted([0, 2, 1, 3]) if self.is_v4 else operand
        return self._line(state, 2)

    def _line(self, operand: Operand, down: int) -> Line:
        found = operands.matrices(operand, self.lanes)
        spec = found.spec.value._replace(padded=self.heads.size % self.lanes == self.heads.channels % self.lanes == 0)
        return found._replace(jumps=operand.strides[:2], pitch=operand.strides[down], spec=Tag(spec))


def prepare(plan: Plan, scan: TimeMixTask) -> None:
    cut = ByHead(scan)
    scratch = plan.scratch((cut.chunks, len(time_mix.SCRATCH_ROWS), LARGEST_HEAD), scan.arithmetic)
    tree = (
        batch_of(scan.varlen),
        cut.heads,
        Function(f"kernels.time_mix.time_mix_v{scan.version}"),
        tuple(map(cut.tokens, [*scan.inputs.values(), scan.y])),
        cut.state(scan.state),
        (operands.scratch(scratch, cut.lanes), operands.scratch(scratch, cut.lanes, "broadcast")),
    )
    launch(plan, "templates.sequences.run_scan", tree, cut.lanes, cut.chunks)
