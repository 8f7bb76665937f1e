"""Steps for the time mixes' gradients: with heads, two scans and then the template of chunks."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nkern.core.dtypes import FLOAT32, DType
from nkern.core.strides import ceil_div
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixBwdTask
from nkern.wgsl.launch.factors import Interval, box_of, intervals
from nkern.wgsl.launch.groups import bound, groups
from nkern.wgsl.launch.sequences import numbers_of, slot_count, with_axis
from nkern.wgsl.launch.time_mix import constants_of, scanning
from nkern.wgsl.params import work
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.gpu import WebGpu

_CHECKPOINT, _CHUNK_KEYS = 64, 32  # With more of either, a chunk's work would not fit in 16 KiB of workgroup memory.
_V4_CHECKPOINT, _V4_SUMS = 8, 4
_CHUNK_WORK = 3 * work.STATE_ELEMENT


def prepare(plan: Plan[WebGpu], task: TimeMixBwdTask) -> None:
    varlen, is_v4, (_, count, *rest) = task.varlen, task.version == 4, task.grad.shape
    size, slots = math.prod(rest), slot_count(varlen, task.state)
    checkpoints = _V4_SUMS * varlen.chunks(_V4_CHECKPOINT) if is_v4 else 2 * varlen.chunks(_CHECKPOINT) * size
    stacked = [*task.inputs.values()], [*task.gradients.values()]
    stack_bytes = (len(task.inputs) - 1) * max(_common(_but_decay(task, each)).itemsize for each in stacked)
    states = max(checkpoints, slots * task.state.shape[-2])
    nbytes, effort = size * max(varlen.tokens * stack_bytes, states * FLOAT32.itemsize), varlen.tokens * size * size
    for interval in groups(plan, varlen, count, QUAD if is_v4 else 1, nbytes, effort * work.STATE_ELEMENT):
        group = _Group(plan, task, interval)
        (_channels if is_v4 else _heads)(plan, task, group)
        for name, terms in group.stacked_gradients.items():
            plan.copy(terms, group.tokens(task.gradients[name]))


def _but_decay(task: TimeMixBwdTask, operands: Iterable[Operand]) -> list[Operand]:
    return [operand for name, operand in zip(task.inputs, operands) if name != "log_decay"]


def _common(operands: list[Operand]) -> DType:
    return operands[0].dtype if all(operand.dtype == operands[0].dtype for operand in operands) else FLOAT32


class _Group:
    """Some heads, or some of version 4's channels, with all their inputs but the decay in one stack."""

    def __init__(self, plan: Plan[WebGpu], task: TimeMixBwdTask, interval: Interval) -> None:
        self.plan, self.task, self.interval, self.is_v4 = plan, task, interval, task.version == 4
        self.stacked = tuple(sorted((name for name in task.inputs if name != "log_decay"), key="v".__eq__))
        self.shape = self.tokens(task.grad).shape[1:]
        stack = self._stack([task.inputs[name] for name in self.stacked])
        for number, name in enumerate(self.stacked):
            plan.copy(self.tokens(task.inputs[name]), stack.sliced(0, number, number + 1))
        self.inputs: Operands = {"stack": stack, "log_decay": bound(plan, self.tokens(task.inputs["log_decay"]))}
        self.grad = bound(plan, self.tokens(task.grad))
        names = self.stacked if self.is_v4 else self.stacked[:-1]  # With heads, a scan writes d_v.
        d_stack = self._stack([task.gradients[name] for name in names])
        self.stacked_gradients = {name: d_stack.sliced(0, number, number + 1) for number, name in enumerate(names)}
        self.outputs: Operands = {"d_stack": d_stack, "d_log_decay": self.gradient("log_decay")}
        self.slots, (tokens, heads, size) = slot_count(task.varlen, task.state), self.shape
        self.box = box_of((1, tokens, self.slots, heads, _V4_SUMS if self.is_v4 else size, size))

    def tokens(self, operand: Operand) -> Operand:
        """As (1, tokens, heads, columns)."""
        part = operand.sliced(1, *self.interval)
        return with_axis(with_axis(part, 1) if self.is_v4 else part, 0)

    def gradient(self, name: str) -> Operand:
        return bound(self.plan, self.tokens(self.task.gradients[name]), read=False, written=True)

    def state(self, operand: Operand) -> Operand:
        named = operand.sliced(0, 0, self.slots)
        return with_axis(named.sliced(2, *self.interval), 1) if self.is_v4 else named.sliced(1, *self.interval)

    def constants(self, kernel: str, staged: Iterable[str], **more: Any) -> dict[str, Any]:
        task = self.task
        found = constants_of(self.plan.device.tuning, task.version, kernel, tuple(staged), self.shape[2])
        checkpoint = _V4_CHECKPOINT if self.is_v4 else _CHECKPOINT
        return found | {"stacked": self.stacked, "checkpoint": checkpoint, "packed": bool(task.varlen.table)} | more

    def scan(self, template: str, constants: dict[str, Any], inputs: Operands, outputs: Operands) -> None:
        steps = scanning(template, constants, self.task.varlen, self.box, self.inputs | inputs, outputs)
        self.plan.device.launch(self.plan, steps)

    def _stack(self, operands: list[Operand]) -> Operand:
        return self.plan.scratch((len(operands), *self.shape), _common(operands))


def _channels(plan: Plan[WebGpu], task: TimeMixBwdTask, group: _Group) -> None:
    checkpoints = plan.scratch((task.varlen.chunks(_V4_CHECKPOINT), 1, _V4_SUMS, group.shape[2]), FLOAT32)
    state, constants = bound(plan, group.state(task.state)), group.constants("", [*task.inputs, "grad"])
    group.scan("channels_bwd", constants, {"state": state}, {"checkpoints": checkpoints})
    outputs = group.outputs | {"checkpoints": checkpoints}
    group.scan("channels_bwd", constants | {"backwards": True}, {"grad": group.grad}, outputs)


def _heads(plan: Plan[WebGpu], task: TimeMixBwdTask, group: _Group) -> None:
    assert task.d_state
    version, chunks, (_, heads, size) = task.version, task.varlen.chunks(_CHECKPOINT), group.shape
    checkpoints = plan.scratch((2 * chunks, heads, size, size), FLOAT32)
    z: Operands = {"z": plan.scratch((2, *group.shape), FLOAT32)} if version == 7 else {}

    def side(number: int) -> Operands:
        """What the state's scan leaves for the chunks, or what its gradient's does."""
        own: Operands = {name: both and both.sliced(0, number, number + 1) for name, both in z.items()}
        return own | {"checkpoints": checkpoints.sliced(0, number * chunks, (number + 1) * chunks)}

    state = plan.contiguous_input(group.state(task.state))
    group.scan("heads", group.constants(f"state_v{version}", task.state_inputs), {}, {"state": state} | side(0))
    by_key = tuple(name for name in task.inputs if name != "v")
    constants = group.constants(f"d_state_v{version}", (*by_key, "grad"), backwards=True)
    outputs: Operands = {"state": bound(plan, group.state(task.d_state), written=True), "y": group.gradient("v")}
    group.scan("heads", constants, {"grad": group.grad}, outputs | side(1))

    constants = group.constants("chunks", (*task.inputs, "grad"), by_key=by_key, terms=1 + len(z), keys=_CHUNK_KEYS)
    inputs = group.inputs | {"grad": group.grad, "checkpoints": checkpoints, "sequences": task.varlen.table} | z
    shares, chunk_work = ceil_div(size, _CHUNK_KEYS), _CHECKPOINT * heads * size * size * _CHUNK_WORK
    numbers = numbers_of(task.varlen, group.box) | {"count": task.varlen.count, "chunks": chunks, "shares": shares}
    for part in intervals(0, chunks, max(plan.device.tuning.most_work // chunk_work, 1)):
        own, workgroups = numbers | {"first_chunk": part.start}, part.size * heads * shares
        step = Step("chunks", constants, (task.varlen.tokens, size), inputs, group.outputs, own, workgroups)
        plan.device.launch(plan, [replace(step, short_quads=False, work=part.size * chunk_work)])
