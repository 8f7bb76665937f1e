"""Adds the launches of a matmul to a plan."""

from dataclasses import replace
from typing import Any

from nkern.cuda.launch import gemm_sm90, layouts, quantized, quantized_tuning, weights
from nkern.cuda.launch.alignment import lines_of
from nkern.cuda.launch.layouts import Terms, axis_layout, layout, real_spec
from nkern.cuda.launch.matmul_tuning import EARLY_BYTES, Choice, choose, decoded_vec
from nkern.cuda.params.hardware import PAIRS, VECTOR_BYTES, WARP
from nkern.cuda.params.matmul import GemvLayout, SmemOperand, TileScheduler
from nkern.cuda.params.mma import QUAD_COLUMNS, QUAD_ROWS
from nkern.cuda.params.views import AccessSpec
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operands
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.jit.arguments import Const, Tag


def prepare(plan: Plan[CudaDevice], matmul: MatmulTask) -> None:
    if quantized_tuning.suits(matmul, plan.device.loader):
        if lines_of(matmul.x) != 3:
            matmul = replace(matmul, x=plan.contiguous_input(matmul.x))
        choice = quantized_tuning.choose(matmul, plan.device.loader)
    else:
        choice = choose(matmul, plan.device.loader)
    scheduler = layouts.scheduler(choice, matmul.y.shape, matmul.sizes[2])
    template, split_k = _TEMPLATES[choice.template], scheduler.split_k.size
    if split_k == 1:
        template(plan, matmul, choice, scheduler)
        return
    y = matmul.y
    every = plan.scratch((split_k, *y.shape), matmul.arithmetic)
    sums = every.stepping(0)
    template(plan, MatmulTask(matmul.x, matmul.weight, sums), choice, scheduler)
    inputs: Operands = {"partials": sums, "bias": matmul.bias, "residual": matmul.residual}
    plan.map(MapTask("matmul.finish", y.shape, inputs, {"y": y}, activations=(matmul.activation,)))


def _gemv(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    loader = plan.device.loader
    real, spec = _specs(loader, matmul, choice)
    rows, columns, warps = choice.rows, choice.columns, choice.threads // WARP
    across, apart, own = (4, 8, [QUAD_ROWS]) if choice.use_mma else (WARP, 1, [])
    piece, row_steps, column_steps = across * choice.vec, range(0, rows, apart), range(0, columns, apart)
    vec = 1 + choice.use_mma
    vectors = [(row + element, column) for column in column_steps for row in row_steps for element in range(vec)]
    sums = layout([QUAD_COLUMNS] * choice.use_mma, own, vectors)
    shares, share_bytes = layouts.shares(choice, real, sums, warps, 1 if choice.use_mma else WARP)
    first_wave = min(scheduler.count, choice.min_blocks_per_sm * loader.multiprocessors)
    gemv = GemvLayout(
        rows=axis_layout(own, row_steps),
        columns=axis_layout(own, column_steps),
        ks=axis_layout([(1, across, choice.vec)]),
        pieces=tuple(Const(piece * number) for number in range(choice.pieces)),
        warp_span=Const(piece * choice.pieces),
        sums=Tag((real.arithmetic, len(vectors) // vec, vec)),
        shares=shares,
        first_wave=first_wave,
        early_bytes=EARLY_BYTES // (first_wave * columns),
    )
    x = layouts.matrix(matmul.x, spec, (int(rows == 1), piece * choice.pieces))
    tile = columns, piece * choice.pieces
    weight = weights.in_place(matmul.weight, spec._replace(space="once"), real, tile)
    block = Block(choice.threads, choice.min_blocks_per_sm, share_bytes)
    tree = scheduler, gemv, x, weight, layouts.epilogue(matmul, real, 1, columns)[0]
    launch(plan, calling("templates.gemv.run_gemv", tree, "templates.gemv.fetch_early"), block, scheduler.count)


def _gemm(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    loader = plan.device.loader
    real, spec = _specs(loader, matmul, choice)
    rows, columns, span = choice.rows, choice.columns, choice.span
    dtype = matmul.x.dtype if choice.use_mma else matmul.arithmetic
    if choice.use_mma:  # Two warps by four. Lines of 64 bytes lie in different banks as they are.
        down, along = (4 * WARP, 2, rows // 2), (WARP, 4, columns // 4)
        row_terms, weight_terms, column_terms = [QUAD_ROWS, down], [QUAD_ROWS, along], [QUAD_COLUMNS, along]
        row_steps, column_steps = range(0, rows // 2, 8), range(0, columns // 4, 8)
        k_terms, step, pitch = [(1, 4, choice.vec)], 4 * choice.vec, span * dtype.itemsize
    else:  # Sixteen threads by sixteen. The padding spreads neighbouring rows over the banks.
        row_terms, weight_terms, column_terms = [(16, 16, 1)], [(1, 16, 1)], [(1, 16, 1)]
        row_steps, column_steps = range(0, rows, 16), range(0, columns, 16)
        k_terms, step, pitch = [], choice.vec, span * dtype.itemsize + VECTOR_BYTES

    def smem_operand(operand: Weight, count: int, offset: int, terms: Terms, steps: range) -> SmemOperand:
        vec, vectors = _loading(operand, count, choice, VECTOR_BYTES // dtype.itemsize)
        loaded = real._replace(vec=vec)
        written, read = (layouts.shared(offset, pitch, each, dtype) for each in (loaded, spec))
        fragments = layout(terms, k_terms, ((row, 0) for row in steps))
        return SmemOperand(weights.in_place(operand, loaded, loaded, (0, 0)), vectors, written, read, fragments)

    x = smem_operand(Weight.dense(matmul.x), rows, 0, row_terms, row_steps)
    weight = smem_operand(matmul.weight, columns, rows * pitch, weight_terms, column_steps)
    held = 1 + choice.use_mma
    epilogue, vec = layouts.epilogue(matmul, real, held, columns)
    vectors = [
        (row, column + element) for row in row_steps for column in column_steps for element in range(0, held, vec)
    ]
    steps, buffer_bytes = tuple(map(Const, range(0, span, step))), (rows + columns) * pitch
    shape, sums = Tag((real.arithmetic, len(vectors) * vec // held, held)), layout(row_terms, column_terms, vectors)
    tree = scheduler, x, weight, Const(span), steps, Const(buffer_bytes), shape, sums, epilogue
    block = Block(choice.threads, choice.min_blocks_per_sm, 2 * buffer_bytes)
    launch(plan, calling("templates.gemm.run_gemm", tree), block, scheduler.count)


def _loading(weight: Weight, rows: int, choice: Choice, widest: int) -> tuple[int, Any]:
    """The `vec` and the layout in which a tile is loaded, with neighbouring threads on neighbours."""
    threads, span, operand = choice.threads, choice.span, weight.values
    if operand and abs(operand.strides[2]) == operand.dtype.itemsize and operand.access != "contiguous":
        deep = threads // rows
        each = span // deep
        return 1, layout([(1, rows, 1)], [(rows, deep, each)], ((0, k) for k in range(each)))
    vec = decoded_vec(min(widest, rows * span // threads), weight)
    across = span // vec
    down = threads // across
    return vec, layout([(across, down, 1)], [(1, across, vec)], ((row, 0) for row in range(0, rows, down)))


def _specs(loader: Loader, matmul: MatmulTask, choice: Choice) -> tuple[AccessSpec, AccessSpec]:
    """A vector as real numbers, and as `mma` takes it."""
    real = real_spec(loader, matmul.arithmetic, choice.vec)
    return real, real._replace(arithmetic=PAIRS[matmul.x.dtype]) if choice.use_mma else real


_TEMPLATES = {
    "gemv": _gemv,
    "gemm": _gemm,
    "gemm_sm90": gemm_sm90.multiply,
    "quantized": quantized.multiply,
    "quantized_sm90": quantized.multiply_sm90,
    "quantized_wgmma": quantized.multiply_sm90,
}
