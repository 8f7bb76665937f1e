"""Steps along sequences: token shifts and time mixes.

Which rows and which slot a sequence has is known only to the shader, as a table may change between launches. So where
the operands outgrow their bindings or would take too long, there is a dispatch for each box of rows and slots, and
each sequence does the part of its work that lies in that box. Between dispatches a sequence's state waits in its slot.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nkern.errors import DeviceError
from nkern.plan import Plan
from nkern.scans import Packing, Scan, Shift
from nkern.strides import Shape, ceil_div, ceil_power
from nkern.tasks import Operand, Operands
from nkern.wgsl import factors, work
from nkern.wgsl.factors import Box, Factor, Factors
from nkern.wgsl.memory import GRAIN
from nkern.wgsl.steps import QUAD, Step
from nkern.wgsl.tuning import Tuning

MIXES, TOKENS, SLOTS, HEADS, KEYS, COLUMNS = range(6)
"""Every operand is given four of these axes. A shift and version 4 have one head, and the rows of a state are keys."""

_TABLE_ROWS = GRAIN // 16  # A uniform's length is compiled in, and so many rows are always inside their buffer.
_MOST_TOKENS = 1 << 13  # Of a sequence in one dispatch: Mesa 22 silently leaves a thread's loops after 65535 turns.
_MOST_MIXES = 8
_COLUMN_THREADS = 64
_HEAD_THREADS = 128  # Each has eight quads of workgroup memory, which makes 16 KiB.


def shift_steps(shift: Shift, tuning: Tuning, window: int) -> Iterator[Step]:
    packing, (tokens, width) = shift.packing, shift.x.shape
    mixes = shift.y.shape[0] if shift.y else 1
    given = {"x": shift.x.broadcast((mixes, tokens, width)), "mix": shift.mix, "y": shift.y}
    parts = {name: _by_token(_with_axis(operand, 2)) for name, operand in given.items() if operand}
    parts["state"] = _by_slot(_with_axis(_with_axis(shift.state, 1), 1))
    whole = (mixes, tokens, _slots(packing, shift.state), 1, 1, width)
    marked_tokens = window // packing.marks.strides[0] if packing.marks else tokens
    sizes = factors.fitted((min(mixes, _MOST_MIXES), min(tokens, marked_tokens), *whole[SLOTS:]), parts, window)
    # Otherwise a sequence's last token may not be bound with its first, or a later mix would find the state changed.
    fused = shift.update and shift.y is not None and sizes[:SLOTS] == whole[:SLOTS]
    constants = {"threads": _COLUMN_THREADS, "packs_halves": tuning.packs_halves}
    if shift.y:
        boxes = [box for box in factors.boxes(whole, sizes) if _sequences(packing, box)]
        yield from (_mixing(packing, parts, box, fused, constants) for box in boxes)
    if shift.update and not fused:
        for box in factors.boxes((1, *whole[TOKENS:]), sizes):
            inputs, outputs = _cut(parts, box, "x"), _cut(parts, box, "state")
            yield from _along("keep", constants, packing, box, inputs, outputs, _chunks(box))


def scan_steps(plan: Plan, scan: Scan, tuning: Tuning, window: int) -> Iterator[Step]:
    parts, whole, sizes = _fitted(scan, window)
    if sizes[KEYS:] != whole[KEYS:]:
        plan.copy(scan.state, contiguous := plan.staged_output(scan.state))
        parts, whole, sizes = _fitted(replace(scan, state=contiguous), window)
    if sizes[KEYS:] != whole[KEYS:]:
        raise DeviceError(f"{plan.op}: a state of {whole[COLUMNS]} channels is more than webgpu can bind at once")
    token_work = math.prod(sizes[HEADS:]) * work.STATE_ELEMENT
    while sizes[TOKENS] > max(tuning.most_work // token_work, 1):
        sizes = factors.halved(sizes, TOKENS)
    constants: dict[str, Any] = {"packs_halves": tuning.packs_halves}
    if scan.version == 4:
        template = "channels"
        constants |= {"threads": _COLUMN_THREADS, "ahead": tuning.loads_ahead, "activation": "sigmoid"}
    else:
        template, lanes = "heads", ceil_power(ceil_div(whole[COLUMNS], QUAD))
        constants |= {"version": scan.version, "lanes": lanes, "bands": min(lanes, _HEAD_THREADS // lanes)}
        constants |= {"padded": whole[COLUMNS] < QUAD * lanes}
    for box in factors.boxes(whole, sizes):
        inputs, outputs = _cut(parts, box, *scan.inputs), _cut(parts, box, "state", "y")
        shares = _chunks(box) if scan.version == 4 else len(box[HEADS])
        longest = min(len(box[TOKENS]), scan.packing.tokens if scan.packing.table else scan.packing.length)
        for done in range(0, longest, _MOST_TOKENS):
            stretch, length = {"done": done, "most_tokens": _MOST_TOKENS}, min(longest - done, _MOST_TOKENS)
            for step in _along(template, constants, scan.packing, box, inputs, outputs, shares):
                tokens = min(len(box[TOKENS]), step.workgroups // shares * length)
                yield replace(step, numbers=step.numbers | stretch, work=max(tokens * token_work, length * work.TOKEN))


def _fitted(scan: Scan, window: int) -> tuple[Factors, Shape, Shape]:
    """The operands, the sizes of the axes, and those of a box that can be bound."""

    def with_heads(operand: Operand) -> Operand:
        return _with_axis(operand, 1) if scan.version == 4 else operand

    parts = {name: _by_token(_with_axis(with_heads(x), 0)) for name, x in (scan.inputs | {"y": scan.y}).items()}
    parts["state"] = state = _by_slot(with_heads(scan.state))
    whole = (1, scan.packing.tokens, _slots(scan.packing, scan.state), *state.operand.shape[1:])
    return parts, whole, factors.fitted(whole, parts, window)


def _mixing(packing: Packing, parts: Factors, box: Box, update: bool, constants: dict[str, Any]) -> Step:
    rows, x = box[TOKENS], parts["x"]
    lead = min(rows.start, 1)
    inputs, outputs = _cut(parts, box, "x", "mix"), _cut(parts, box, "y")
    inputs["previous"] = x.part((box[MIXES], range(rows.start - lead, rows.stop - lead), *box[SLOTS:]))
    inputs["marks"] = packing.marks and packing.marks.sliced(0, rows.start, rows.stop)
    (outputs if update else inputs).update(_cut(parts, box, "state"))
    constants = constants | {"mixes": len(box[MIXES])}
    shape = len(rows), len(box[COLUMNS])
    workgroups = ceil_div(len(rows) * ceil_div(shape[1], QUAD), _COLUMN_THREADS)
    numbers = _numbers(packing, box) | {"lead": lead}
    return Step("shift", constants, shape, inputs, outputs, numbers, workgroups, short_quads=False)


def _along(
    template: str,
    constants: dict[str, Any],
    packing: Packing,
    box: Box,
    inputs: Operands,
    outputs: Operands,
    shares: int,
) -> Iterator[Step]:
    """Steps with `shares` workgroups for each sequence that may have work in `box`."""
    sequences, shape = _sequences(packing, box), (len(box[TOKENS]), len(box[COLUMNS]))
    for first in sequences[:: _TABLE_ROWS if packing.table else packing.count]:
        # Version 7 has no storage buffer to spare for the table.
        table = packing.table and packing.table.sliced(0, first, first + _TABLE_ROWS)
        count = min(sequences.stop - first, _TABLE_ROWS if table else packing.count)
        numbers = _numbers(packing, box) | {"first_sequence": first, "shares": shares}
        step = Step(template, constants, shape, inputs | {"table": table}, outputs, numbers, count * shares)
        yield replace(step, short_quads=False, uniforms=("table",))


def _numbers(packing: Packing, box: Box) -> dict[str, int | float]:
    starts = {"first_row": box[TOKENS].start, "first_slot": box[SLOTS].start}
    return starts | {
        "slots": len(box[SLOTS]),
        "heads": len(box[HEADS]),
        "keys": len(box[KEYS]),
        "length": packing.length,
    }


def _sequences(packing: Packing, box: Box) -> range:
    if packing.table:
        return range(packing.count)
    rows, slots = box[TOKENS], box[SLOTS]
    return range(max(rows.start // packing.length, slots.start), min(ceil_div(rows.stop, packing.length), slots.stop))


def _slots(packing: Packing, state: Operand) -> int:
    return state.shape[0] if packing.table else packing.count


def _chunks(box: Box) -> int:
    return ceil_div(len(box[COLUMNS]), QUAD * _COLUMN_THREADS)


def _cut(parts: Factors, box: Box, *names: str) -> Operands:
    return {name: parts[name].part(box) for name in names}


def _by_token(operand: Operand) -> Factor:
    return Factor(operand, (MIXES, TOKENS, HEADS, COLUMNS))


def _by_slot(operand: Operand) -> Factor:
    return Factor(operand, (SLOTS, HEADS, KEYS, COLUMNS))


def _with_axis(operand: Operand, axis: int) -> Operand:
    shape, strides = operand.shape, operand.strides
    return operand.view((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))
