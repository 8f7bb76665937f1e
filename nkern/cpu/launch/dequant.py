"""The launch that writes out a quantised matrix."""

from nkern.core.dtypes import FLOAT32
from nkern.cpu.launch import operands
from nkern.cpu.launch.blocks import CHUNK_TERMS
from nkern.cpu.launch.views import rows_by_thread
from nkern.cpu.runtime.kernel import launch
from nkern.ir.matmul import DequantTask
from nkern.ir.plan import Plan


def prepare(plan: Plan, task: DequantTask) -> None:
    weight, y, lanes = task.weight, task.y, operands.register_lanes(FLOAT32)
    grid, chunks = rows_by_thread(*weight.shape, lanes, y.size // CHUNK_TERMS)
    tree = grid, operands.stored(weight, lanes), operands.matrices(y, lanes)
    launch(plan, "templates.dequant.run_dequant", tree, lanes, chunks)
