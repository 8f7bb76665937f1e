"""Cuts a backward pass into groups of heads or channels, in each of which every token and slot can be bound at once."""

from collections.abc import Iterator

from nkern.core.strides import ceil_div
from nkern.errors import DeviceError
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import VarlenBatch
from nkern.wgsl.launch import bindings
from nkern.wgsl.launch.factors import Interval, intervals
from nkern.wgsl.runtime.gpu import WebGpu


def groups(
    plan: Plan[WebGpu], varlen: VarlenBatch, count: int, grain: int, nbytes: int, work: int = 1
) -> Iterator[Interval]:
    """Of `count` heads or channels, in multiples of `grain`, with their own temporaries.

    One takes `nbytes` of the largest operand, and so much `work` in a dispatch.
    """
    fitting = plan.device.max_binding_size // (grain * nbytes)
    if fitting < 1:
        raise DeviceError(
            f"{plan.op}: {varlen.tokens} tokens in {varlen.count} sequences are more than webgpu can bind at once, "
            "expected a smaller batch or fewer slots"
        )
    grains, most = ceil_div(count, grain), min(fitting, max(plan.device.tuning.most_work // (grain * work), 1))
    for group in intervals(0, count, count if grains <= most else grain * ceil_div(grains, ceil_div(grains, most))):
        with plan.temporaries():
            yield group


def bound(plan: Plan[WebGpu], operand: Operand, *, read: bool = True, written: bool = False) -> Operand:
    """A group's part of an operand, by way of a contiguous copy if that lies too far apart."""
    if bindings.span(operand) <= plan.device.max_binding_size:
        return operand
    stand_in = plan.contiguous_output(operand) if written else plan.scratch(operand.shape, operand.dtype)
    if read:
        plan.copy(operand, stand_in)
    return stand_in
