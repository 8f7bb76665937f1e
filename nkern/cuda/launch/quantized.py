"""The launches that multiply 16-bit rows by a quantised weight on the tensor cores."""

from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.cuda.launch import layouts
from nkern.cuda.launch.layouts import axis_layout, layout
from nkern.cuda.launch.matmul_tuning import Choice
from nkern.cuda.launch.weights import Stage
from nkern.cuda.params.hardware import HOPPER, MBARRIER_BYTES, PAIRS, WARP
from nkern.cuda.params.matmul import TileScheduler
from nkern.cuda.params.mma import BOX, LINE_BYTES, QUAD, QUAD_COLUMNS, QUAD_ROWS, WARPGROUP, Boxes, Pipeline, Wgmma
from nkern.cuda.params.quantized import CHUNK_ROWS, PAIR_UNITS, PIECE, WarpgroupTiling, WarpTiling
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch, shared_room
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const, Function, Real, Tag

_EARLY_BYTES = 6 << 20  # Of weights that are fetched before a kernel starts. More delays its first loads.
_SWIZZLE_BYTES = 8 * LINE_BYTES
_MOST_SUMS = 96  # Of a consumer thread that needs none of the producer's registers.
_PRELUDE = "templates.staging.fetch_early"


def multiply(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    loader, x, own = plan.device.loader, matmul.x, PIECE // QUAD
    rows, columns, warp_columns = choice.rows, choice.columns, choice.warp_columns
    beside = columns // warp_columns
    deep = choice.threads // WARP // beside
    stage = Stage(loader.capability, choice.span, choice.threads)
    first_wave = min(scheduler.count, choice.min_blocks_per_sm * loader.multiprocessors)
    staging = stage.weights(matmul.weight, columns, False, _early(matmul.weight, choice, first_wave))
    x_copy = stage.copy(x, rows, 1, PIECE * x.dtype.itemsize, rows == 1)
    pairs = stage.real._replace(arithmetic=PAIRS[x.dtype], vec=own)
    staged_x = x_copy.target.matrix
    staged_x = layouts.shared(staged_x.address.value, staged_x.pitch.value if rows > 1 else 0, pairs, x.dtype)
    column_terms, warp_span = [QUAD_ROWS, (WARP, beside, warp_columns)], choice.span // deep
    row_steps, column_steps = range(0, rows, 8), range(0, warp_columns, 8)
    room = _room(loader.capability, choice)
    stages = max(min(choice.stages, room // stage.nbytes), 2)
    tiling = WarpTiling(
        x=staged_x,
        rows=axis_layout([QUAD_ROWS], row_steps),
        columns=axis_layout(column_terms, column_steps),
        ks=axis_layout([(1, QUAD, own), (beside * WARP, deep, warp_span)]),
        pieces=tuple(map(Const, range(0, warp_span, PIECE))),
        accumulate=Function(f"templates.quantized.{'by_codes' if choice.scales_sums else 'by_weights'}"),
        sums=Tag((FLOAT32.name, len(column_steps), 2 * len(row_steps))),
        ones=Tag((FLOAT32.name, 2, own)),
        unit=Real(PAIR_UNITS[x.dtype] if choice.scales_sums else 1.0, FLOAT32),
        stages=Const(stages),
        stage_bytes=Const(stage.nbytes),
    )
    vectors = [(row + element, column) for column in column_steps for row in row_steps for element in (0, 1)]
    shares, share_bytes = layouts.shares(choice, stage.real, layout([QUAD_COLUMNS], column_terms, vectors), deep)
    rest = x_copy, tiling, shares, layouts.epilogue(matmul, stage.real, 1, columns)[0]
    block = Block(choice.threads, choice.min_blocks_per_sm, max(stages * stage.nbytes, share_bytes))
    launch(
        plan, calling("templates.quantized.run_quantized", (scheduler, staging, rest), _PRELUDE), block, scheduler.count
    )


def multiply_sm90(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    loader, rows, boxes = plan.device.loader, choice.rows, choice.span // BOX
    blocks = min(scheduler.count, choice.min_blocks_per_sm * loader.multiprocessors)
    stage = Stage(loader.capability, choice.span, WARPGROUP, boxes * rows * LINE_BYTES)
    staging = stage.weights(matmul.weight, choice.columns, True, _early(matmul.weight, choice, blocks))
    stage_bytes = ceil_div(stage.nbytes, _SWIZZLE_BYTES) * _SWIZZLE_BYTES
    stages = max(min(choice.stages, _room(HOPPER, choice) // (stage_bytes + 2 * MBARRIER_BYTES)), 2)
    warps, depth = (choice.threads - WARPGROUP) // WARP, choice.pieces * PIECE
    column_terms = [QUAD_ROWS, (WARP, warps, 16)]
    vectors = [(row + element, column) for column in (0, 8) for row in range(0, CHUNK_ROWS, 8) for element in (0, 1)]
    tiling = WarpgroupTiling(
        columns=axis_layout(column_terms, (0, 8)),
        ks=axis_layout([QUAD_COLUMNS]),
        steps=tuple(map(Const, range(0, choice.span, depth))),
        pieces=tuple(map(Const, range(0, depth, PIECE))),
        box_bytes=Const(rows * LINE_BYTES),
        kind=Tag(Wgmma(matmul.x.dtype.name, depth, None, Boxes(rows))),
        sums=Tag((FLOAT32.name, 2, rows // QUAD)),
        layout=layout([QUAD_COLUMNS], column_terms, vectors),
        one=Real(1.0, FLOAT32),
        consumer_warps=Const(warps),
        blocks=blocks,
        lends_registers=Const(rows // 2 > _MOST_SUMS),
    )
    pipeline = Pipeline(Const(0), Const(stages), Const(stage_bytes))
    rest = pipeline, tiling, Tag(0), layouts.epilogue(matmul, stage.real, 1, choice.columns)[0]
    block = Block(choice.threads, choice.min_blocks_per_sm, stages * (stage_bytes + 2 * MBARRIER_BYTES))
    call = calling("templates.quantized_sm90.run_quantized_sm90", (scheduler, staging, rest), _PRELUDE)
    launch(plan, call, block, blocks, layouts.tensor_map(matmul.x, (3, 2, 1, 0), rows))


def _early(weight: Weight, choice: Choice, blocks: int) -> tuple[int, int]:
    return blocks, _EARLY_BYTES * weight.format.codes_per_byte // (blocks * choice.columns)


def _room(capability: int, choice: Choice) -> int:
    """The driver keeps a KiB of shared memory for each block."""
    return ((228 << 10) if capability == HOPPER else shared_room(capability)) // choice.min_blocks_per_sm - 1024
