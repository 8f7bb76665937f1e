"""What a target is asked to do along sequences of tokens, on operands that have no address yet.

Nothing here is empty. Every last axis is contiguous, and the other strides may be anything, 0 among them for an input.
No output or state shares memory with another operand. States have the arithmetic's dtype.
"""

from dataclasses import dataclass

from nkern.core.dtypes import DType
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
