"""Shares token shifts, time mixes and sampling among threads, and binds them to their kernels."""

from dataclasses import replace

from nkern.cpu import host, launch, operands, threads, time_mix
from nkern.cpu.records import Batch, Grid, Heads, Line
from nkern.dtypes import DType
from nkern.jit.arguments import Address, Fixed, Function, Real, Tag
from nkern.plan import Plan
from nkern.scans import LARGEST_HEAD, Packing, Sampling, Scan, Shift
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import Operand

_CHUNK = 1 << 15  # Elements of results, or of states, that are worth a thread's while.
_V4_HEAD = 256  # Version 4's channels are independent. So many make runs long enough to stream.


def shift(plan: Plan, shift: Shift) -> None:
    (tokens, width), lanes = shift.x.shape, _lanes(shift.state.dtype)
    share = ceil_div(tokens, threads.worth((shift.y.size if shift.y else shift.packing.count * width) // _CHUNK))
    x, state = (operands.matrices(operand, lanes) for operand in (shift.x, shift.state))
    mix, y = (
        operand and operands.matrices(operand, lanes)._replace(jumps=operand.strides[:2], depth=operand.shape[0])
        for operand in (shift.mix, shift.y)
    )
    tree = Grid(tokens, width, None, Fixed(lanes), share), _batch(shift.packing), x, state, mix, y, int(shift.update)
    plan.launch(launch.bind("shift.shift", tree, lanes, ceil_div(tokens, share)))


def scan(plan: Plan, scan: Scan) -> None:
    by_token, state, channels = [*scan.inputs.values(), scan.y], scan.state, scan.y.size // scan.packing.tokens
    if scan.version == 4:
        count = ceil_div(channels, _V4_HEAD)
        by_token = [operand.split(1, count, _V4_HEAD) for operand in by_token]
        state = state.split(2, count, _V4_HEAD).permuted([0, 2, 1, 3])
    _, count, rows, size = state.shape
    lanes = min(_lanes(scan.arithmetic), max(ceil_power(size), 16))
    items = count * scan.packing.count
    share = ceil_div(items, threads.worth(scan.y.size * rows // _CHUNK))
    chunks = ceil_div(items, share)

    def line(operand: Operand, pitch: int) -> Line:
        found = operands.matrices(operand, lanes)
        form = found.form.value._replace(padded=size % lanes == channels % lanes == 0)
        return found._replace(jumps=operand.strides[:2], pitch=pitch, form=Tag(form))

    scratch = plan.scratch((chunks, len(time_mix.SCRATCH_ROWS), LARGEST_HEAD), scan.arithmetic)
    tree = (
        _batch(scan.packing),
        Heads(count, size, channels, Fixed(lanes), share),
        Function(f"time_mix.v{scan.version}"),
        tuple(line(operand, operand.strides[0]) for operand in by_token),
        line(state, state.strides[2]),
        (operands.scratch(scratch, lanes), operands.scratch(scratch, lanes, "broadcast")),
    )
    plan.launch(launch.bind("sequences.run_scan", tree, lanes, chunks))


def sample(plan: Plan, sampling: Sampling) -> None:
    (rows, width), real = sampling.logits.shape, sampling.uniform.dtype
    lanes, share = _lanes(real), ceil_div(rows, threads.worth(rows * width // _CHUNK))
    chunks = ceil_div(rows, share)
    masses = plan.scratch((chunks, 1, ceil_div(width, lanes) * lanes), real)
    by_row = sampling.logits, sampling.uniform.unsqueezed(), sampling.tokens.unsqueezed()
    tree = (
        Grid(rows, width, None, Fixed(lanes), share),
        *(operands.matrices(operand, lanes) for operand in by_row),
        operands.scratch(replace(masses, strides=(masses.strides[0], 0, real.itemsize)), lanes),
        Real(sampling.temperature and 1 / sampling.temperature, real),
        Real(sampling.top_p, real),
    )
    plan.launch(launch.bind("sample.sample", tree, lanes, chunks))


def _lanes(real: DType) -> int:
    return host.VECTOR_BYTES // real.itemsize


def _batch(packing: Packing) -> Batch:
    table, marks = (operand and Address.of(operand) for operand in (packing.table, packing.marks))
    return Batch(packing.count, packing.length, table, marks)
