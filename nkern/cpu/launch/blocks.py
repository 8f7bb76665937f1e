"""Cuts a matmul into blocks, and gives each thread its scratch."""

import math
from typing import Any

from nkern.core.strides import ceil_div
from nkern.cpu.launch import operands
from nkern.cpu.launch.operands import unrolled
from nkern.cpu.params.matmul import Blocking, Epilogue, Factors, RegisterTile, Stored
from nkern.cpu.params.rows import Line
from nkern.cpu.runtime import threads
from nkern.cpu.runtime.kernel import launch
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const, Function, Real, activation_of

FEW_TILE_ROWS = 4
TILE_ROWS = 6  # Of a Vector each: three quarters of the registers.
BLOCK_COLUMNS = 512
_BAND_ROWS = 264  # A step of these is half of a small second-level cache.
PADDING = 16  # Elements, which keep the rows of scratch out of one set of the cache.
CHUNK_TERMS = 1 << 17  # Multiplications that are worth a thread's while.


class Blocked:
    """A matmul cut into blocks, at most `breadth` columns wide, for a tile of `height` by `width` Vectors."""

    def __init__(self, plan: Plan, matmul: MatmulTask, height: int, width: int, lanes: int, breadth: int) -> None:
        self.plan, self.matmul, self.lanes = plan, matmul, lanes
        rows, columns, size_k = matmul.sizes
        grain = math.lcm(width, lanes)
        band = ceil_div(rows, ceil_div(rows, _BAND_ROWS) * height) * height
        strips = matmul.count * ceil_div(rows, band) * ceil_div(columns, grain)
        share = ceil_div(strips, threads.worth(matmul.y.size * size_k // CHUNK_TERMS))
        heads, widest = matmul.y.shape[1], breadth // grain
        self.cut = Blocking(heads, rows, columns, size_k, band, grain, widest, strips, share, Const(lanes))
        self.chunks = ceil_div(strips, share)
        self.sums = self.scratch(band, breadth + PADDING)
        zero = Real(0.0, matmul.arithmetic)
        self.tile = RegisterTile(unrolled(height), unrolled(width), Const(lanes), (zero,) * (height * width), None)

    def scratch(self, rows: int, columns: int) -> Operand:
        return self.plan.scratch((self.chunks, rows, columns), self.matmul.arithmetic)

    def launch(self, kernel: str, x: Line, weight: Stored, *extras: Any, factors: Factors | None = None) -> None:
        matmul, lanes = self.matmul, self.lanes
        ends = matmul.bias, matmul.residual, matmul.y
        bias, residual, y = (operand and operands.matrices(operand, lanes) for operand in ends)
        epilogue = Epilogue(factors, bias, activation_of(matmul.activation), residual, y)
        tree = self.cut, Function(kernel), x, weight, operands.scratch(self.sums, lanes), epilogue, extras
        launch(self.plan, "templates.matmul.run_matmul", tree, lanes, self.chunks)


def widened_inputs(plan: Plan, matmul: MatmulTask) -> Operand:
    """A few rows are read again for every few columns, so they are converted once."""
    if matmul.x.dtype == matmul.arithmetic and matmul.x.access == "contiguous":
        return matmul.x
    x = plan.scratch(matmul.x.shape, matmul.arithmetic)
    plan.copy(matmul.x, x)
    return x
