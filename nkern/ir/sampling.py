"""What a target is asked to draw tokens from."""

from dataclasses import dataclass

from nkern.ir.operand import Operand
from nkern.ir.task import Task


@dataclass(frozen=True)
class SampleTask(Task):
    """One token for each row of logits: see `nkern.ops.sample.sample`."""

    family = "sample"

    logits: Operand
    """(rows, vocabulary)"""
    uniform: Operand
    """(rows,), of the logits' arithmetic dtype."""
    tokens: Operand
    """int32 (rows,)"""
    temperature: float
    """0, or one whose reciprocal is a normal number in that dtype."""
    top_p: float
    top_k: int
    """Less than the vocabulary, or 0 to keep all of it."""
    min_p: float
