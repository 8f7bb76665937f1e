"""What a target is asked to do along sequences of tokens, on operands that have no address yet.

Nothing here is empty. Every last axis is contiguous, and the other strides may be anything, 0 among them for an input.
No output or state shares memory with another operand. States have the arithmetic's dtype.
"""

from dataclasses import dataclass

from nkern.core.dtypes import DType
from nkern.core.strides import ceil_div
from nkern.ir.operand import Operand
from nkern.ir.task import Task

LARGEST_HEAD = 128


@dataclass(frozen=True)
class VarlenBatch:
    """How `count` sequences share `tokens` rows. With no table they are equally long, and number b has slot b.

    The contents of the table and the marks may change between launches.
    """

    count: int
    tokens: int
    table: Operand | None = None
    """int32 (count, 4): each sequence's first row, its length, which may be 0, its slot, and padding."""
    marks: Operand | None = None
    """int32 (tokens, 2): for the first row of a sequence its slot and its length, and for the others -1 and 0."""

    @property
    def length(self) -> int:
        """Of every sequence, if there is no table."""
        return self.tokens // self.count

    def chunks(self, size: int) -> int:
        """How many numbers its chunks of `size` tokens take. No chunk has tokens of two sequences.

        With a table, those of sequence b start at `first row // size + b`, which leaves some numbers unused.
        """
        return self.tokens // size + self.count if self.table else self.count * ceil_div(self.length, size)


@dataclass(frozen=True)
class ShiftTask(Task):
    """`y[g] = mix[g] * x + (1 - mix[g]) * previous`. With `update`, each sequence's last x then goes to its slot."""

    family = "shift"

    varlen: VarlenBatch
    x: Operand
    """(tokens, C)"""
    state: Operand
    """(slots, C)"""
    mix: Operand | None
    y: Operand | None
    """Both (G, tokens, C), or both None if there is only the update."""
    update: bool


@dataclass(frozen=True)
class ShiftBwdTask(Task):
    """The gradients of one shift that updates its state. All but the states are (tokens, C)."""

    family = "shift_bwd"

    varlen: VarlenBatch
    inputs: dict[str, Operand]
    """grad, x, mix and state."""
    outputs: dict[str, Operand]
    """d_x, d_mix and d_state. That holds the gradient of the new state, and is updated to that of `state`."""


@dataclass(frozen=True)
class TimeMixTask(Task):
    """A time mix: see `nkern.ops.recurrence` for the formulas.

    version  inputs                       each, and y     state
    4        r, k, v, log_decay, first    (tokens, C)     (slots, 3, C)
    6        r, k, v, log_decay, first    (tokens, H, N)  (slots, H, N, N)
    7        r, k, v, log_decay, a, b     (tokens, H, N)  (slots, H, N, N)

    What is the same for every token has a first stride of 0: `first`, version 4's decay, and version 5's, which is
    otherwise version 6.
    """

    family = "time_mix"

    version: int
    varlen: VarlenBatch
    inputs: dict[str, Operand]
    state: Operand
    y: Operand

    @property
    def arithmetic(self) -> DType:
        return self.state.dtype


@dataclass(frozen=True)
class TimeMixBwdTask(Task):
    """The gradients of a `TimeMixTask`, whose `state` is only read. A target makes its own checkpoints of that."""

    family = "time_mix_bwd"

    version: int
    varlen: VarlenBatch
    grad: Operand
    inputs: dict[str, Operand]
    state: Operand
    gradients: dict[str, Operand]
    """By their inputs' names. Each has a row for each token, even if its input does not."""
    d_state: Operand | None
    """The gradient of the new state, which is updated to that of `state`. Version 4 has none."""

    @property
    def arithmetic(self) -> DType:
        return self.state.dtype

    @property
    def state_inputs(self) -> dict[str, Operand]:
        """Those that the state depends on."""
        return {name: operand for name, operand in self.inputs.items() if name not in ("r", "first")}
