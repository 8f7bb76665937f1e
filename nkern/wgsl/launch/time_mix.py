"""Steps for the time mixes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.errors import DeviceError
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixTask, VarlenBatch
from nkern.wgsl.launch import factors
from nkern.wgsl.launch.factors import Box, Factors
from nkern.wgsl.launch.sequences import (
    COLUMN_THREADS,
    COLUMNS,
    HEADS,
    KEYS,
    TOKENS,
    by_slot,
    by_token,
    column_chunks,
    parts_in,
    slot_count,
    steps_along,
    with_axis,
)
from nkern.wgsl.params import work
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.params.tuning import Tuning
from nkern.wgsl.runtime.gpu import WebGpu

_MOST_TOKENS = 1 << 13  # Of a sequence in one dispatch: Mesa 22 silently leaves a thread's loops after 65535 turns.
_HEAD_THREADS = 128  # Each has eight quads of workgroup memory, which makes 16 KiB.


def prepare(plan: Plan[WebGpu], scan: TimeMixTask) -> None:
    plan.device.launch(plan, _steps(plan, scan))


def _steps(plan: Plan[WebGpu], scan: TimeMixTask) -> Iterator[Step]:
    tuning, max_binding_size = plan.device.tuning, plan.device.max_binding_size
    parts, whole, sizes = _fitted(scan, max_binding_size)
    if sizes[KEYS:] != whole[KEYS:]:
        plan.copy(scan.state, contiguous := plan.contiguous_output(scan.state))
        parts, whole, sizes = _fitted(replace(scan, state=contiguous), max_binding_size)
    if sizes[KEYS:] != whole[KEYS:]:
        raise DeviceError(f"{plan.op}: a state of {whole[COLUMNS]} channels is more than webgpu can bind at once")
    token_work = math.prod(sizes[HEADS:]) * work.STATE_ELEMENT
    while sizes[TOKENS] > max(tuning.most_work // token_work, 1):
        sizes = factors.halved(sizes, TOKENS)
    constants = constants_of(tuning, scan.version, f"time_mix_v{scan.version}", tuple(scan.inputs), whole[COLUMNS])
    for box in factors.boxes(whole, sizes):
        inputs, outputs = parts_in(parts, box, *scan.inputs), parts_in(parts, box, "state", "y")
        yield from scanning("channels" if scan.version == 4 else "heads", constants, scan.varlen, box, inputs, outputs)


def constants_of(tuning: Tuning, version: int, kernel: str, staged: tuple[str, ...], size: int) -> dict[str, Any]:
    """For a forward scan over the `staged` inputs, each in a binding of its own."""
    constants = {"version": version, "kernel": kernel, "backwards": False, "staged": staged, "stacked": ()}
    if version == 4:
        return constants | {"threads": COLUMN_THREADS, "ahead": tuning.loads_ahead, "activation": "sigmoid"}
    value_threads = ceil_power(ceil_div(size, QUAD))
    bands = min(value_threads, _HEAD_THREADS // value_threads)
    return constants | {"value_threads": value_threads, "bands": bands, "padded": size < QUAD * value_threads}


def scanning(
    template: str, constants: dict[str, Any], varlen: VarlenBatch, box: Box, inputs: Operands, outputs: Operands
) -> Iterator[Step]:
    """The steps of a scan through one box."""
    shares = column_chunks(box) if constants["version"] == 4 else box[HEADS].size
    token_work = math.prod(places.size for places in box[HEADS:]) * work.STATE_ELEMENT
    longest = min(box[TOKENS].size, varlen.tokens if varlen.table else varlen.length)
    for done, stop in list(factors.intervals(0, longest, _MOST_TOKENS))[:: -1 if constants["backwards"] else 1]:
        stretch, length = {"done": done, "most_tokens": _MOST_TOKENS}, stop - done
        for step in steps_along(template, constants, varlen, box, inputs, outputs, shares):
            tokens = min(box[TOKENS].size, step.workgroups // shares * length)
            yield replace(step, numbers=step.numbers | stretch, work=max(tokens * token_work, length * work.TOKEN))


def _fitted(scan: TimeMixTask, max_binding_size: int) -> tuple[Factors, Shape, Shape]:
    """The operands, the sizes of the axes, and those of a box that can be bound."""

    def with_heads(operand: Operand) -> Operand:
        return with_axis(operand, 1) if scan.version == 4 else operand

    parts = {name: by_token(with_axis(with_heads(x), 0)) for name, x in (scan.inputs | {"y": scan.y}).items()}
    parts["state"] = state = by_slot(with_heads(scan.state))
    whole = (1, scan.varlen.tokens, slot_count(scan.varlen, scan.state), *state.operand.shape[1:])
    return parts, whole, factors.fitted(whole, parts, max_binding_size)
