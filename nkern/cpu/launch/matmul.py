"""Chooses a matmul's kernel by its shape."""

from nkern.cpu.launch import operands
from nkern.cpu.launch.blocks import FEW_TILE_ROWS, Blocked, widened_inputs
from nkern.cpu.launch.gemm import in_pairs, run_gemm, transpose_of
from nkern.cpu.launch.gemv import run_gemv
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const

# Beyond so many rows, packing a weight costs less than decoding it for each tile of them.
_FEW_ROWS, _FEW_ROWS_IN_BLOCKS, _FEW_ROWS_IN_PAIRS = 40, 16, 12
_SHALLOW = 256  # Shorter dot products spend much of their time on the sum across lanes.
_DIRECT_COLUMNS = 4096  # So few sums fit in cache all the same, and long runs stream faster.
_DIRECT_STEP = 8  # Rows of a weight that are streamed side by side.


def prepare(plan: Plan, matmul: MatmulTask) -> None:
    rows, columns, size_k = matmul.sizes
    values = matmul.weight.values
    transpose = Weight.dense(turned) if (turned := transpose_of(values)) else None
    few_rows = _FEW_ROWS_IN_BLOCKS if matmul.weight.format.has_blocks else _FEW_ROWS
    few_rows = _FEW_ROWS_IN_PAIRS if in_pairs(matmul) else few_rows
    if values and columns <= FEW_TILE_ROWS and rows > 4 * FEW_TILE_ROWS:  # A few columns are the transpose's few rows.
        bias, residual = (operand and operand.transposed() for operand in (matmul.bias, matmul.residual))
        y = matmul.y.transposed()
        prepare(plan, MatmulTask(values, Weight.dense(matmul.x), y, bias, residual, matmul.activation))
    elif rows > (FEW_TILE_ROWS if transpose or size_k < _SHALLOW else few_rows):
        run_gemm(plan, matmul, transpose)
    elif transpose:
        _direct(plan, matmul, transpose)
    else:
        run_gemv(plan, matmul)


def _direct(plan: Plan, matmul: MatmulTask, transpose: Weight) -> None:
    lanes = operands.vector_lanes(matmul.arithmetic)
    height = 1 if matmul.sizes[0] == 1 else FEW_TILE_ROWS
    x = operands.matrices(widened_inputs(plan, matmul), lanes, "broadcast")
    blocked = Blocked(plan, matmul, height, 1, lanes, _DIRECT_COLUMNS)
    blocked.launch(
        "templates.gemm.gemm_direct",
        x,
        operands.stored(transpose, lanes),
        blocked.tile._replace(step=Const(_DIRECT_STEP)),
    )
