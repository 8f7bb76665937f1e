"""Adds the launches of a matmul to a plan."""

from dataclasses import replace
from typing import Any

from nkern.core.strides import ceil_div
from nkern.cuda.launch import layouts, quantized, quantized_tuning, weights
from nkern.cuda.launch.layouts import Terms, axis_layout, layout
from nkern.cuda.launch.matmul_tuning import Choice, can_have_outlet, choose, decoded_vec, lines_of
from nkern.cuda.params.hardware import MBARRIER_BYTES, PAIRS, VECTOR_BYTES, WARP
from nkern.cuda.params.matmul import (
    CHUNK_COLUMNS,
    WARP_BOXES,
    WARP_ROWS,
    GemvLayout,
    Outlet,
    Residency,
    SmemOperand,
    TileScheduler,
)
from nkern.cuda.params.mma import (
    BOX,
    BOX_BYTES,
    LINE_BYTES,
    QUAD_COLUMNS,
    QUAD_ROWS,
    WARPGROUP,
    Boxes,
    Pipeline,
    TmaOperand,
    Wgmma,
)
from nkern.cuda.params.views import AccessSpec
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, TensorMap, calling, launch
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.task import MapTask
from nkern.jit.arguments import Const, Function, Tag

_EARLY_BYTES = 4 << 20  # Of weights that are fetched before a kernel starts. More delays its first loads.
_PIPELINE_BYTES = 226 << 10
_MOST_STAGES = 24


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
        early_bytes=_EARLY_BYTES // (first_wave * columns),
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


def _gemm_sm90(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    loader = plan.device.loader
    real, _ = _specs(loader, matmul, choice)
    warpgroups, blocks = choice.rows // BOX, min(scheduler.count, loader.multiprocessors)
    # Rows past the end are not even copied. Whatever lies in their place reaches only sums that are not stored.
    x, x_map, x_bytes = _tma_operand(matmul.x, 0, 0, min(choice.rows, ceil_div(matmul.sizes[0], 8) * 8))
    weight, weight_map, weight_bytes = _tma_operand(matmul.weight.codes, 1, x_bytes, choice.columns)
    stage_bytes = x_bytes + weight_bytes
    overrun = max(warpgroups * BOX_BYTES - stage_bytes, 0)
    epilogue, vec = layouts.epilogue(matmul, real, 2, choice.columns)
    has_outlet = vec == 2 and can_have_outlet(choice) and _suits_outlet(matmul)
    outlet_bytes, chunk = (WARP_BOXES * choice.rows * LINE_BYTES, BOX) if has_outlet else (0, CHUNK_COLUMNS)
    outlet, *maps = _outlet(matmul, choice, x_bytes) if has_outlet else (None,)
    stages = min((_PIPELINE_BYTES - outlet_bytes - overrun) // stage_bytes, _MOST_STAGES)
    vectors = [(row, first + element) for first in range(0, chunk, 8) for row in (0, 8) for element in range(0, 2, vec)]
    sums = layout([QUAD_ROWS, (WARP, warpgroups * WARPGROUP // WARP, 16)], [QUAD_COLUMNS], vectors)
    kind = Tag(Wgmma(matmul.x.dtype.name, BOX, Boxes(BOX, x.transposed.value), Boxes(BOX, weight.transposed.value)))
    residency = Residency(Const(warpgroups), blocks, early_k=_EARLY_BYTES // (blocks * weight_bytes) * BOX)
    shape = Tag((real.arithmetic, choice.columns // 4, 2))
    block = Block(choice.threads, 1, outlet_bytes + stages * (stage_bytes + 2 * MBARRIER_BYTES) + overrun)
    pipeline = Pipeline(Const(outlet_bytes), stages, stage_bytes)
    deliver = Function("templates.outlet.send" if outlet else "templates.gemm_sm90.store_directly")
    tree = scheduler, pipeline, residency, x, weight, kind, shape, sums, epilogue, outlet, deliver
    call = calling("templates.gemm_sm90.run_gemm_sm90", tree, "templates.gemm_sm90.fetch_early")
    launch(plan, call, block, blocks, x_map, weight_map, *maps)


def _suits_outlet(matmul: MatmulTask) -> bool:
    operands = [x for x in (matmul.y, matmul.residual) if x]
    return matmul.sizes[1] % 8 == 0 and all(x.dtype == matmul.x.dtype and lines_of(x) == 3 for x in operands)


def _outlet(matmul: MatmulTask, choice: Choice, box_bytes: int) -> tuple[Any, ...]:
    """At the start of shared memory. It comes with its tensor maps."""
    pairs = [(matmul.y, WARP_ROWS), (matmul.residual, box_bytes // LINE_BYTES)]
    maps = [layouts.tensor_map(x, (3, 2, 1, 0), lines) for x, lines in pairs if x]
    y, *residual = (layouts.tma_operand(2 + i, each, 0, choice.columns // BOX) for i, each in enumerate(maps))
    return Outlet(y, next(iter(residual), None), box_bytes), *maps


def _tma_operand(operand: Operand, number: int, offset: int, rows: int) -> tuple[TmaOperand, TensorMap, int]:
    """Also the bytes that it takes of each stage."""
    transposed = lines_of(operand) == 2
    boxes, lines = (ceil_div(rows, BOX), BOX) if transposed else (1, rows)
    found = layouts.tensor_map(operand, (2, 3, 1, 0) if transposed else (3, 2, 1, 0), lines)
    return layouts.tma_operand(number, found, offset, boxes, transposed), found, boxes * lines * LINE_BYTES


def _specs(loader: Loader, matmul: MatmulTask, choice: Choice) -> tuple[AccessSpec, AccessSpec]:
    """A vector as real numbers, and as `mma` takes it."""
    real = AccessSpec(matmul.arithmetic.name, matmul.arithmetic.name, loader.capability, choice.vec)
    return real, real._replace(arithmetic=PAIRS[matmul.x.dtype]) if choice.use_mma else real


_TEMPLATES = {
    "gemv": _gemv,
    "gemm": _gemm,
    "gemm_sm90": _gemm_sm90,
    "quantized": quantized.multiply,
    "quantized_sm90": quantized.multiply_sm90,
    "quantized_wgmma": quantized.multiply_sm90,
}
