"""The launches of the time mixes."""

from typing import Any

from nkern.cuda.launch.layouts import matrix, real_spec
from nkern.cuda.launch.segments import Scans
from nkern.cuda.launch.sequences import CHANNEL_THREADS, batch_of, by_thread
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.scan import CHUNK, States
from nkern.cuda.runtime.kernel import CudaDevice
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixBwdTask, TimeMixTask
from nkern.jit.arguments import Const


def prepare(plan: Plan[CudaDevice], scan: TimeMixTask) -> None:
    if scan.version == 4:
        inputs = [scan.inputs[name] for name in ("r", "k", "v")]
        scan_channels(plan, "time_mix_v4", scan, inputs, by_channel(plan, scan.y))
    else:
        states, values_first = States(scan.state, scan.state, None), {"v": scan.inputs["v"]} | scan.inputs
        Scans(plan, scan).scan("time_mix", values_first, [scan.y], states)


def scan_channels(
    plan: Plan[CudaDevice], kernel: str, scan: TimeMixTask | TimeMixBwdTask, inputs: list[Operand], *rest: Any
) -> None:
    """One of version 4's kernels, which takes the `rest` after the state."""
    spec = real_spec(plan.device.loader, scan.arithmetic)
    constant = tuple(by_channel(plan, scan.inputs[name]) for name in ("log_decay", "first"))
    state = by_channel(plan, scan.state.split(1, 1, 3))
    state = state._replace(jumps=(state.jumps[0], Const(0), Const(0)))
    batch = batch_of(spec, scan.varlen, scan.varlen.table, scan.varlen.count, scan.state.shape[2], CHANNEL_THREADS)
    tree = batch, tuple(map(Const, range(CHUNK))), tuple(by_channel(plan, x) for x in inputs), constant, state, *rest
    by_thread(plan, f"kernels.time_mix.{kernel}", tree, batch, scan.state)


def by_channel(plan: Plan[CudaDevice], operand: Operand) -> Matrix:
    return matrix(operand, real_spec(plan.device.loader, plan.arithmetic), (1, 1))
