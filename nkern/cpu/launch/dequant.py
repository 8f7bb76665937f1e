"""The launch that writes out a quantised matrix."""

from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.cpu.launch import operands
from nkern.cpu.launch.blocks import CHUNK_TERMS
from nkern.cpu.launch.operands import register_lanes
from nkern.cpu.params.rows import Grid
from nkern.cpu.runtime import threads
from nkern.cpu.runtime.kernel import launch
from nkern.ir.matmul import DequantTask
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const


def prepare(plan: Plan, task: DequantTask) -> None:
    weight, y = task.weight, task.y
    (rows, width), lanes = weight.shape, register_lanes(FLOAT32)
    share = ceil_div(rows, threads.worth(y.size // CHUNK_TERMS))
    tree = Grid(rows, width, None, Const(lanes), share), operands.stored(weight, lanes), operands.matrices(y, lanes)
    launch(plan, "templates.dequant.run_dequant", tree, lanes, ceil_div(rows, share))
