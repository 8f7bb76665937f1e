"""Chooses a matmul's kernel by its shape."""

from nkern.cpu.launch import operands
from nkern.cpu.launch.blocks import BLOCK_COLUMNS, FEW_TILE_ROWS, PADDING, TILE_ROWS, Blocked, widened_inputs
from nkern.cpu.launch.gemv import run_gemv
from nkern.cpu.launch.operands import register_lanes, unrolled
from nkern.cpu.params import host
from nkern.cpu.params.matmul import Packing
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const, Function

# Beyond so many rows, packing a weight costs less than decoding it for each tile of them.
_FEW_ROWS, _FEW_ROWS_IN_BLOCKS = 48, 24
_SHALLOW = 256  # Shorter dot products spend much of their time on the sum across lanes.
_STEP_BYTES = 1024  # Of each row of inputs, in one step along K.
_SPAN_BYTES = 512  # Packed from each row of a weight that is stored along N: shorter runs waste memory's bandwidth.
_DIRECT_COLUMNS = 4096  # So few sums fit in cache all the same, and long runs stream faster.
_DIRECT_STEP = 8  # Rows of a weight that are streamed side by side.
_EXCHANGED = [0, 1, 3, 2]


def prepare(plan: Plan, matmul: MatmulTask) -> None:
    rows, columns, size_k = matmul.sizes
    values = matmul.weight.values
    transpose = _transpose_of(values)
    few_rows = _FEW_ROWS_IN_BLOCKS if matmul.weight.format.has_blocks else _FEW_ROWS
    if values and columns <= FEW_TILE_ROWS and rows > 4 * FEW_TILE_ROWS:  # A few columns are the transpose's few rows.
        bias, residual = (operand and operand.permuted(_EXCHANGED) for operand in (matmul.bias, matmul.residual))
        y = matmul.y.permuted(_EXCHANGED)
        prepare(plan, MatmulTask(values, Weight.dense(matmul.x), y, bias, residual, matmul.activation))
    elif rows > (FEW_TILE_ROWS if transpose or size_k < _SHALLOW else few_rows):
        _packed(plan, matmul, transpose)
    elif transpose:
        _direct(plan, matmul, transpose)
    else:
        run_gemv(plan, matmul)


def _direct(plan: Plan, matmul: MatmulTask, transpose: Weight) -> None:
    lanes = host.VECTOR_BYTES // matmul.arithmetic.itemsize
    height = 1 if matmul.sizes[0] == 1 else FEW_TILE_ROWS
    x = operands.matrices(widened_inputs(plan, matmul), lanes, "broadcast")
    blocked = Blocked(plan, matmul, height, 1, lanes, _DIRECT_COLUMNS)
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
    blocked = Blocked(plan, matmul, TILE_ROWS, 1, lanes, BLOCK_COLUMNS)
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
