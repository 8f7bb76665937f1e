"""The scans of a time mix with heads: of whole sequences, or of segments if those would leave most of the GPU idle.

That takes three more launches. Two scan every segment at once, for its transition and for what it adds to the state,
and the template of the join then finds the state that each starts from.
"""

import math
from collections.abc import Iterable
from functools import partial

from nkern.core import symbolic
from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.heads import padded_size, scan_heads, spread
from nkern.cuda.launch.layouts import Terms, layout, matrix, radix, real_spec, shared
from nkern.cuda.launch.sequences import batch_of
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.scan import Join, Share, States
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixBwdTask, TimeMixTask
from nkern.jit.arguments import Const, Function, Tag

_BLOCKS = 4  # On each multiprocessor, to keep it busy.
_LEAST_TOKENS, _LEAST_SEGMENTS = 1024, 12  # Of a sequence. Fewer gain less than the other launches cost.
_PADDING = 8  # Numbers after a column in shared memory, so that the next starts in other banks.


def segment_tokens(count: int, tokens: int, heads: int, multiprocessors: int, unit: int) -> int:
    """A multiple of `unit`, or 0 if the sequences are better left whole."""
    length, each = tokens // count, max(_BLOCKS * multiprocessors // (count * heads), 1)
    size = unit * max(ceil_div(length, each * unit), 2 * math.isqrt(length) // unit)  # Shorter ones slow the join.
    return size if length >= max(_LEAST_SEGMENTS * size, _LEAST_TOKENS) else 0


class Scans:
    """Those of one task, which share their transitions. A segment is a multiple of their checkpoints' `interval`."""

    def __init__(self, plan: Plan[CudaDevice], task: TimeMixTask | TimeMixBwdTask, interval: int = 32) -> None:
        self.plan, self.task, self.interval, varlen, entry = plan, task, interval, task.varlen, task.state.shape[1:]
        sizes = varlen.count, varlen.tokens, entry[0], plan.device.loader.multiprocessors, interval
        self.tokens = symbolic.apply(segment_tokens, *sizes) if task.arithmetic == FLOAT32 else 0
        if self.tokens:
            self._transitions, self._starts = (
                plan.scratch((varlen.chunks(self.tokens), *entry), FLOAT32) for _ in range(2)
            )
            inputs = {name: x for name, x in task.inputs.items() if name in ("log_decay", "a", "b")}
            states = States(self._transitions, self._transitions, None, diagonal=Const(1))
            scan_heads(plan, f"transition_v{task.version}", varlen, inputs, [], states, segment=self.tokens)

    def scan(
        self, kernel: str, inputs: dict[str, Operand], outputs: list[Operand], states: States, backwards: bool = False
    ) -> None:
        """`states` holds Operands."""
        run = partial(scan_heads, self.plan, f"{kernel}_v{self.task.version}", self.task.varlen, inputs)
        if self.tokens:
            from_zeros = States(self._starts, self._starts, None, diagonal=Const(0))
            run([], from_zeros, backwards=backwards, segment=self.tokens)
            self._join(states._replace(checkpoints=self._starts), backwards)
            states = States(self._starts, None, states.checkpoints)
        run(outputs, states, backwards=backwards, interval=self.interval, segment=self.tokens)

    def _join(self, states: States, backwards: bool) -> None:
        varlen, (_, heads, size, _) = self.task.varlen, self._starts.shape
        spec, padded = real_spec(self.plan.device.loader, FLOAT32), padded_size(size)
        rows, columns, fours = [(QUAD, padded, 1)], [(1, QUAD, 1)], range(0, padded, 4 * QUAD)
        pitch = (padded + _PADDING) * FLOAT32.itemsize

        def own(operand: Operand, across: Terms = columns, steps: Iterable[int] = (0,), vec: int = 1) -> Share:
            found = matrix(operand, spec._replace(vec=vec), (padded, padded))
            return Share(found, layout(rows, across, ((0, step) for step in steps)))

        # The gradient goes back through the transposed transition.
        transitions = self._transitions.transposed() if backwards else self._transitions
        if self.task.version == 7:
            vec = widest_vec(4, size, transitions)
            steps = [four + key for four in fours for key in range(0, 4, vec)]
            product, factors = "by_matrix", own(transitions, [(1, QUAD, 4)], steps, vec)
        else:
            *outer, down, across = transitions.strides
            product, factors = "by_diagonal", own(transitions.view(transitions.shape, (*outer, down + across, 0)))
        join = Join(
            tokens=self.tokens,
            groups=radix(ceil_div(size, QUAD)),
            backwards=Const(backwards),
            written=Share(shared(0, pitch, spec, FLOAT32), layout(columns, rows, [(0, 0)])),
            read=Share(
                shared(0, pitch, spec._replace(vec=4), FLOAT32),
                layout([], [(1, QUAD, 4)], ((column, four) for column in range(QUAD) for four in fours)),
            ),
            columns=Tag(QUAD),
            buffer_bytes=Const(QUAD * pitch),
        )
        batch = batch_of(spec, varlen, varlen.table, varlen.count, heads, QUAD * padded)
        ends = States(*(operand and own(operand) for operand in states[:3]))
        tree = batch, join, Function(f"templates.join.{product}"), factors, ends
        blocks = batch.count * join.groups.size
        block = Block(QUAD * padded, 1, spread(self.plan.device.loader, blocks, 2 * QUAD * pitch))
        launch(self.plan, calling("templates.join.run_join", tree), block, blocks)
