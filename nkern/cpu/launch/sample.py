"""The launch that draws tokens."""

from dataclasses import replace

from nkern.core.strides import ceil_div
from nkern.cpu.launch import operands
from nkern.cpu.launch.views import CHUNK, rows_by_thread
from nkern.cpu.runtime.kernel import launch
from nkern.ir.plan import Plan
from nkern.ir.sampling import SampleTask
from nkern.jit.arguments import Real


def prepare(plan: Plan, sampling: SampleTask) -> None:
    (rows, width), real = sampling.logits.shape, sampling.uniform.dtype
    lanes = operands.vector_lanes(real)
    grid, chunks = rows_by_thread(rows, width, lanes, rows * width // CHUNK)
    masses = plan.scratch((chunks, 1, ceil_div(width, lanes) * lanes), real)
    by_row = sampling.logits, sampling.uniform.unsqueezed(), sampling.tokens.unsqueezed()
    cuts = Real(sampling.top_p, real), sampling.top_k, Real(sampling.min_p, real)
    tree = (
        grid,
        *(operands.matrices(operand, lanes) for operand in by_row),
        operands.scratch(replace(masses, strides=(masses.strides[0], 0, real.itemsize)), lanes),
        Real(0.0, real),
        (Real(1 / sampling.temperature, real), *cuts) if sampling.temperature else None,
    )
    launch(plan, "kernels.sample.sample", tree, lanes, chunks)
