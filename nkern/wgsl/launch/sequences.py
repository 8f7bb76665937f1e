"""What the steps along sequences share.

Which rows and which slot a sequence has is known only to the shader, as a table may change between launches. So where
the operands outgrow their bindings or would take too long, there is a dispatch for each box of rows and slots, and
each sequence does the part of its work that lies in that box. Between dispatches a sequence's state waits in its slot.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nkern.core.strides import ceil_div
from nkern.ir.operand import Operand, Operands
from nkern.ir.scan import VarlenBatch
from nkern.wgsl.launch.factors import Box, Factor, Factors, Interval, intervals
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.memory import GRAIN

MIXES, TOKENS, SLOTS, HEADS, KEYS, COLUMNS = range(6)
"""Every operand is given four of these axes. A shift and version 4 have one head, and the rows of a state are keys."""

_TABLE_ROWS = GRAIN // 16  # A uniform's length is compiled in, and so many rows are always inside their buffer.
COLUMN_THREADS = 64


def steps_along(
    template: str,
    constants: dict[str, Any],
    varlen: VarlenBatch,
    box: Box,
    inputs: Operands,
    outputs: Operands,
    shares: int,
) -> Iterator[Step]:
    """Steps with `shares` workgroups for each sequence that may have work in `box`."""
    sequences, shape = sequences_in(varlen, box), (box[TOKENS].size, box[COLUMNS].size)
    for first, stop in intervals(*sequences, _TABLE_ROWS if varlen.table else varlen.count):
        # Version 7 has no storage buffer to spare for the table.
        table = varlen.table and varlen.table.sliced(0, first, first + _TABLE_ROWS)
        numbers = numbers_of(varlen, box) | {"first_sequence": first, "shares": shares}
        step = Step(template, constants, shape, inputs | {"table": table}, outputs, numbers, (stop - first) * shares)
        yield replace(step, short_quads=False, uniforms=("table",))


def numbers_of(varlen: VarlenBatch, box: Box) -> dict[str, int | float]:
    starts = {"first_row": box[TOKENS].start, "first_slot": box[SLOTS].start}
    return starts | {
        "slots": box[SLOTS].size,
        "heads": box[HEADS].size,
        "keys": box[KEYS].size,
        "length": varlen.length,
    }


def sequences_in(varlen: VarlenBatch, box: Box) -> Interval:
    if varlen.table:
        return Interval(0, varlen.count)
    rows, slots = box[TOKENS], box[SLOTS]
    return Interval(max(rows.start // varlen.length, slots.start), min(ceil_div(rows.stop, varlen.length), slots.stop))


def slot_count(varlen: VarlenBatch, state: Operand) -> int:
    return state.shape[0] if varlen.table else varlen.count


def column_chunks(box: Box) -> int:
    return ceil_div(box[COLUMNS].size, QUAD * COLUMN_THREADS)


def parts_in(parts: Factors, box: Box, *names: str) -> Operands:
    return {name: parts[name].part(box) for name in names}


def by_token(operand: Operand) -> Factor:
    return Factor(operand, (MIXES, TOKENS, HEADS, COLUMNS))


def by_slot(operand: Operand) -> Factor:
    return Factor(operand, (SLOTS, HEADS, KEYS, COLUMNS))


def with_axis(operand: Operand, axis: int) -> Operand:
    shape, strides = operand.shape, operand.strides
    return operand.view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))
