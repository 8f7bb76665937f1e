"""Steps for the token shift."""

from collections.abc import Iterator

from nkern.core.strides import ceil_div
from nkern.ir.plan import Plan
from nkern.ir.scan import ShiftTask, VarlenBatch
from nkern.wgsl.launch import factors
from nkern.wgsl.launch.factors import Box, Factors, Interval
from nkern.wgsl.launch.sequences import (
    COLUMN_THREADS,
    COLUMNS,
    MIXES,
    SLOTS,
    TOKENS,
    by_slot,
    by_token,
    column_chunks,
    numbers_of,
    parts_in,
    sequences_in,
    slot_count,
    steps_along,
    with_axis,
)
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.gpu import WebGpu

_MOST_MIXES = 8


def prepare(plan: Plan[WebGpu], shift: ShiftTask) -> None:
    plan.device.launch(plan, _steps(plan, shift))


def _steps(plan: Plan[WebGpu], shift: ShiftTask) -> Iterator[Step]:
    max_binding_size = plan.device.max_binding_size
    varlen, (tokens, width) = shift.varlen, shift.x.shape
    mixes = shift.y.shape[0] if shift.y else 1
    given = {"x": shift.x.broadcast((mixes, tokens, width)), "mix": shift.mix, "y": shift.y}
    parts = {name: by_token(with_axis(operand, 2)) for name, operand in given.items() if operand}
    parts["state"] = by_slot(with_axis(with_axis(shift.state, 1), 1))
    whole = (mixes, tokens, slot_count(varlen, shift.state), 1, 1, width)
    marked_tokens = max_binding_size // varlen.marks.strides[0] if varlen.marks else tokens
    sizes = factors.fitted(
        (min(mixes, _MOST_MIXES), min(tokens, marked_tokens), *whole[SLOTS:]), parts, max_binding_size
    )
    # Otherwise a sequence's last token may not be bound with its first, or a later mix would find the state changed.
    fused = shift.update and shift.y is not None and sizes[:SLOTS] == whole[:SLOTS]
    if shift.y:
        boxes = [box for box in factors.boxes(whole, sizes) if sequences_in(varlen, box).size > 0]
        yield from (_mixing(varlen, parts, box, fused) for box in boxes)
    if shift.update and not fused:
        for box in factors.boxes((1, *whole[TOKENS:]), sizes):
            inputs, outputs = parts_in(parts, box, "x"), parts_in(parts, box, "state")
            constants = {"threads": COLUMN_THREADS}
            yield from steps_along("keep", constants, varlen, box, inputs, outputs, column_chunks(box))


def _mixing(varlen: VarlenBatch, parts: Factors, box: Box, update: bool) -> Step:
    rows, x = box[TOKENS], parts["x"]
    lead = min(rows.start, 1)
    inputs, outputs = parts_in(parts, box, "x", "mix"), parts_in(parts, box, "y")
    inputs["previous"] = x.part((box[MIXES], Interval(rows.start - lead, rows.stop - lead), *box[SLOTS:]))
    inputs["marks"] = varlen.marks and varlen.marks.sliced(0, rows.start, rows.stop)
    (outputs if update else inputs).update(parts_in(parts, box, "state"))
    constants = {"threads": COLUMN_THREADS, "mixes": box[MIXES].size}
    shape = rows.size, box[COLUMNS].size
    workgroups = ceil_div(rows.size * ceil_div(shape[1], QUAD), COLUMN_THREADS)
    numbers = numbers_of(varlen, box) | {"lead": lead}
    return Step("shift", constants, shape, inputs, outputs, numbers, workgroups, short_quads=False)
