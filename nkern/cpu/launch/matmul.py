"""Chooses a matmul's kernel by its shape, cuts it into blocks, and gives each thread its scratch."""

import math
from typing import Any

from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.cpu.launch import operands
from nkern.cpu.launch.operands import register_lanes, unrolled
from nkern.cpu.params import host
from nkern.cpu.params.matmul import Blocking, Epilogue, Factors, Packing, RegisterTile, Stored, Sweep
from nkern.cpu.params.rows import Grid, Line
from nkern.cpu.runtime import threads
from nkern.cpu.runtime.kernel import launch
from nkern.ir.formats import INT8, Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_rows
from nkern.ir.task import RowTask
from nkern.jit.arguments import Const, Function, Real, activation_of

_FEW_ROWS = 16  # Beyond this, packing a weight costs less than decoding it for each tile of rows.
_FEW_TILE_ROWS = 4
_SHALLOW = 256  # Shorter dot products spend much of their time on the sum across lanes.
TILE_ROWS = 6  # Of a Vector each: three quarters of the registers.
_STEP_BYTES = 1024  # Of each row of inputs, in one step along K.
_BAND_ROWS = 264  # A step of these is half of a small second-level cache.
_BLOCK_COLUMNS = 512
_SPAN_BYTES = 512  # Packed from each row of a weight that is stored along N: shorter runs waste memory's bandwidth.
_DIRECT_COLUMNS = 4096  # So few sums fit in cache all the same, and long runs stream faster.
_DIRECT_STEP = 8  # Rows of a weight that are streamed side by side.
_BYTES_AHEAD = 6144  # What memory can deliver in the time that it takes to answer.
PADDING = 16  # Elements, which keep the rows of scratch out of one set of the cache.
CHUNK_TERMS = 1 << 17  # Multiplications that are worth a thread's while.
_EXCHANGED = [0, 1, 3, 2]


def prepare(plan: Plan, matmul: MatmulTask) -> None:
    rows, columns, size_k = matmul.sizes
    values = matmul.weight.values
    transpose = _transpose_of(values)
    if values and columns <= _FEW_TILE_ROWS and rows > _FEW_ROWS:  # A few columns are the transpose's few rows.
        bias, residual = (operand and operand.permuted(_EXCHANGED) for operand in (matmul.bias, matmul.residual))
        y = matmul.y.permuted(_EXCHANGED)
        prepare(plan, MatmulTask(values, Weight.dense(matmul.x), y, bias, residual, matmul.activation))
    elif rows > (_FEW_TILE_ROWS if transpose or size_k < _SHALLOW else _FEW_ROWS):
        _packed(plan, matmul, transpose)
    elif transpose:
        _direct(plan, matmul, transpose)
    else:
        _gemv(plan, matmul)


class _Blocked:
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


def _gemv(plan: Plan, matmul: MatmulTask) -> None:
    weight, factors, lanes = matmul.weight, None, register_lanes(matmul.arithmetic)
    height, width = (1, 4) if matmul.sizes[0] == 1 else (_FEW_TILE_ROWS, 4 if host.HAS_MASKS else 3)
    if height == 1 and not weight.format.has_blocks:
        lanes *= 2
    if weight.format is INT8:  # Its scales can be taken out of the loop.
        weight, (x, factors) = Weight.dense(weight.codes), _int8_inputs(plan, matmul, lanes)
    stored, size_k = operands.stored(weight, lanes), weight.shape[1]
    run, overlaps, add = len(stored.phases) * lanes, False, "add_products"
    if run > lanes:
        overlaps = size_k >= run and size_k % min(weight.block_size, run) == 0
        x = _dealt_inputs(plan, matmul, stored, lanes, size_k - run if overlaps else size_k)
        add = "add_scaled_sums" if height == 1 else add
    elif not factors:
        x = _widened_inputs(plan, matmul)
    blocked, row_bytes = _Blocked(plan, matmul, height, width, lanes, _BLOCK_COLUMNS), ceil_div(size_k * weight.bits, 8)
    sweep = Sweep(
        overlaps=Const(overlaps),
        packed=Const(weight.codes.access == "contiguous" and weight.codes.strides[-2] == row_bytes),
        ahead=max(ceil_div(_BYTES_AHEAD, row_bytes), width),
        add=Function(f"templates.gemv.{add}"),
        cells=operands.scratch(blocked.sums, lanes, "broadcast"),
    )
    inputs = operands.matrices(x, lanes, padded=run > lanes)
    blocked.launch("templates.gemv.gemv", inputs, stored, blocked.tile, sweep, factors=factors)


def _direct(plan: Plan, matmul: MatmulTask, transpose: Weight) -> None:
    lanes = host.VECTOR_BYTES // matmul.arithmetic.itemsize
    height = 1 if matmul.sizes[0] == 1 else _FEW_TILE_ROWS
    x = operands.matrices(_widened_inputs(plan, matmul), lanes, "broadcast")
    blocked = _Blocked(plan, matmul, height, 1, lanes, _DIRECT_COLUMNS)
    blocked.launch(
        "templates.gemm.gemm_direct",
        x,
        operands.stored(transpose, lanes),
        blocked.tile._replace(step=Const(_DIRECT_STEP)),
    )


def _packed(plan: Plan, matmul: MatmulTask, transpose: Weight | None) -> None:
    size = matmul.arithmetic.itemsize
    lanes, step = host.VECTOR_BYTES // size, _STEP_BYTES // size
    if transpose:
        pack, side, span, ahead = "templates.gemm.pack_columns", lanes, _SPAN_BYTES // size, 0
    else:
        pack, side, span, ahead = "templates.gemm.pack_rows", register_lanes(matmul.arithmetic), lanes, lanes
    blocked = _Blocked(plan, matmul, TILE_ROWS, 1, lanes, _BLOCK_COLUMNS)
    inputs, panels = blocked.scratch(blocked.cut.height, step + PADDING), blocked.scratch(span // lanes * step, lanes)
    packing = Packing(
        inputs=operands.scratch(inputs, lanes),
        numbers=operands.scratch(inputs, lanes, "broadcast"),
        pack=Function(pack),
        pieces=operands.scratch(panels, side),
        panels=operands.scratch(panels, lanes),
        square=unrolled(side),
        span=Const(span),
        ahead=Const(ahead),
    )
    x, weight = operands.matrices(matmul.x, lanes), operands.stored(transpose or matmul.weight, side)
    blocked.launch("templates.gemm.gemm", x, weight, blocked.tile._replace(step=Const(step)), packing)


def _transpose_of(values: Operand | None) -> Weight | None:
    """A dense weight's transpose, if the weight is stored along N."""
    if values is None or values.access == "contiguous" or 1 in values.shape[2:]:
        return None
    transpose = values.permuted(_EXCHANGED)
    return Weight.dense(transpose) if transpose.access == "contiguous" else None


def _widened_inputs(plan: Plan, matmul: MatmulTask) -> Operand:
    """A few rows are read again for every few columns, so they are converted once."""
    if matmul.x.dtype == matmul.arithmetic and matmul.x.access == "contiguous":
        return matmul.x
    x = plan.scratch(matmul.x.shape, matmul.arithmetic)
    plan.copy(matmul.x, x)
    return x


def _dealt_inputs(plan: Plan, matmul: MatmulTask, weight: Stored, lanes: int, last: int) -> Operand:
    (rows, _, size_k), run = matmul.sizes, len(weight.phases) * lanes
    x = plan.scratch((1, 1, rows, ceil_div(size_k, run) * run + PADDING), FLOAT32)
    lines = operands.matrices(matmul.x, lanes), operands.matrices(x, lanes, padded=True)
    grid = Grid(rows, size_k, None, Const(lanes), None)
    launch(plan, "templates.dequant.run_dealing", (grid, weight.phases, last, *lines), lanes, 1)
    return x


def _int8_inputs(plan: Plan, matmul: MatmulTask, lanes: int) -> tuple[Operand, Factors]:
    """The inputs of a matmul over an int8 matrix's bare codes."""
    (mx, rx), (my, ry), x = matmul.weight.per("column"), matmul.weight.per("row"), matmul.x
    scaled, totals, offsets = (plan.scratch((*x.shape[:-1], width), FLOAT32) for width in (x.shape[-1], 1, 1))
    outputs: Operands = {"scaled": scaled, "totals": totals, "offsets": offsets}
    run_rows(plan, RowTask("matmul.int8_inputs", x.shape, {"x": x, "mx": mx, "rx": rx}, outputs, passes=1))
    by_column = (operands.matrices(part, lanes) for part in (ry, my))
    by_row = (operands.matrices(operand, lanes, "broadcast") for operand in (totals, offsets))
    return scaled, Factors(*by_column, *by_row)
