"""The launches that multiply 16-bit rows by a quantised weight on the tensor cores."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.core.dtypes import BFLOAT16, FLOAT32, DType
from nkern.cuda.launch import layouts
from nkern.cuda.launch.layouts import axis_layout, layout
from nkern.cuda.launch.matmul_tuning import Choice
from nkern.cuda.launch.staging import Stage, aligned, read_as
from nkern.cuda.params.hardware import HOPPER, HOPPER_SHARED_BYTES, MBARRIER_BYTES, PAIRS, WARP
from nkern.cuda.params.matmul import TileScheduler
from nkern.cuda.params.mma import LINE_BYTES, QUAD, QUAD_COLUMNS, QUAD_ROWS, WARPGROUP, Boxes, Pipeline, Wgmma
from nkern.cuda.params.quantized import (
    BYTE_UNITS,
    CHUNK_ROWS,
    LEVEL_TABLE_BYTES,
    PAIR_BIASES,
    PIECE,
    Roles,
    WarpgroupTiling,
    WarpTiling,
)
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch, shared_room
from nkern.ir.matmul import MatmulTask
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const, Function, Real, Tag

_FEW_ROWS_BYTES, _LEAST_STAGES = 130 << 10, 3  # More stages in flight only lengthen the wait for the first.
_EARLY_BYTES = 3 << 20  # Of weights that are fetched before a kernel starts. More delays its first loads.
_MOST_SUMS = 96  # Of a consumer thread that needs none of the producers' registers.
_SPREAD_ROWS = [(QUAD, 2, 4), (2 * QUAD, 4, 1)]
"""Two neighbouring quads read rows of `x` that are four apart, which the swizzle puts in different banks."""


def multiply(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    loader = plan.device.loader
    stage = Stage(matmul.x, choice, loader.capability, choice.threads, has_tma=False)
    staging = stage.staging(matmul.weight, shared_pieces=False)
    tiling, share_bytes = _warp_tiling(matmul, choice, stage)
    stages = max(min(choice.stages, shared_room(loader.capability) // choice.min_blocks_per_sm // stage.stride), 2)
    ring = Pipeline(Const(0), Const(stages), Const(stage.stride))
    tree = scheduler, staging, ring, tiling, layouts.epilogue(matmul, stage.real, 1, choice.columns)[0]
    block = Block(choice.threads, choice.min_blocks_per_sm, max(stages * stage.stride, share_bytes))
    launch(plan, calling("templates.quantized.ring.run_ring", tree), block, scheduler.count)


def multiply_sm90(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    """A block takes a whole multiprocessor. With room for two, an early start would leave some with both."""
    blocks, has_wgmma = min(scheduler.count, plan.device.loader.multiprocessors), choice.template == "quantized_wgmma"
    weight, unit, has_table = matmul.weight, 1.0, choice.scaling == "sums" and bool(matmul.weight.format.levels)
    if has_table:
        unit = _level_unit(weight.format.levels, matmul.x.dtype)
        weight = replace(weight, format=replace(weight.format, levels=tuple(x * unit for x in weight.format.levels)))
    producers = WARPGROUP if has_wgmma or weight.format.has_blocks else WARP
    stage = Stage(matmul.x, choice, HOPPER, producers, has_tma=True)
    staging = stage.staging(weight, shared_pieces=has_wgmma)
    epilogue, vec = layouts.epilogue(matmul, stage.real, 1 + has_wgmma, choice.columns)
    tiling: Any
    if has_wgmma:
        tiling, taken = _warpgroup_tiling(matmul, choice, vec), 0
    else:
        tiling, taken = _warp_tiling(matmul, choice, stage, has_table * LEVEL_TABLE_BYTES, unit)
    offset, each = aligned(taken), stage.stride + 4 * MBARRIER_BYTES
    wanted = choice.stages if has_wgmma else min(max(_FEW_ROWS_BYTES // each, _LEAST_STAGES), choice.stages)
    stages = min(wanted, (HOPPER_SHARED_BYTES - offset) // each)
    roles = Roles(
        blocks=blocks,
        consumer=Function(f"templates.quantized.sm90.{'on_warpgroups' if has_wgmma else 'on_warps'}"),
        early_k=_EARLY_BYTES * weight.format.codes_per_byte // (blocks * choice.columns),
        has_table=Const(has_table),
        lends_registers=Const(has_wgmma and choice.rows // 2 > _MOST_SUMS),
    )
    arrivals = len(staging.tma_copies) + producers * (1 + bool(staging.copies))
    pipelines = _pipelines(offset, stages, stage.stride, arrivals, x_apart=has_wgmma and len(tiling.steps) == 1)
    tree = scheduler, staging, pipelines, tiling, epilogue, roles
    block = Block(choice.threads + producers, 1, max(offset + stages * each, HOPPER_SHARED_BYTES // 2))
    call = calling("templates.quantized.sm90.run_sm90", tree, waits=False, signals=False)
    launch(plan, call, block, blocks, *stage.maps)


def _pipelines(offset: int, stages: int, stride: int, arrivals: int, x_apart: bool) -> tuple[Pipeline, ...]:
    """Only `wgmma` reads an `x` that is apart, so one thread can free it for its warp."""
    weights = Pipeline(*map(Const, (offset, stages, stride, WARP, arrivals - x_apart)))
    x = Pipeline(*map(Const, (offset + 2 * MBARRIER_BYTES * stages, stages, stride)))
    return (weights, x) if x_apart else (weights,)


@functools.cache
def _level_unit(levels: tuple[float, ...], dtype: DType) -> float:
    """In which they round best. A level errs alike wherever it is used, so the errors' mean adds up along K."""
    units = np.linspace(1, 2, 1024, endpoint=False)[:, None]
    errors = (units * levels).astype(dtype) / units - levels
    return units[np.argmin(errors.std(1) + 8 * abs(errors.mean(1)))].item()


def _warp_tiling(
    matmul: MatmulTask, choice: Choice, stage: Stage, offset: int = 0, unit: float = 1.0
) -> tuple[WarpTiling, int]:
    """Also where its shares end, which start at `offset` in shared memory."""
    dtype, own, beside = matmul.x.dtype, PIECE // QUAD, choice.columns // choice.warp_columns
    deep = choice.threads // WARP // beside
    column_terms, warp_span = [QUAD_ROWS, (WARP, beside, choice.warp_columns)], choice.span // deep
    row_steps, column_steps = range(0, choice.rows, 8), range(0, choice.warp_columns, 8)
    vectors = [(row + element, column) for column in column_steps for row in row_steps for element in (0, 4)]
    shares, share_bytes = layouts.shares(choice, stage.real, layout([(1, QUAD, 1)], column_terms, vectors), deep)
    form, scales_x = matmul.weight.format, choice.scaling == "x"
    kind = BFLOAT16 if scales_x else dtype  # It has float32's range.
    takes_codes = choice.scaling != "weights" and not form.levels
    is_byte = takes_codes and form.codes_per_byte == 1
    origin = PAIR_BIASES[kind] + form.zero if takes_codes and not is_byte else 0
    return WarpTiling(
        threads=Const(choice.threads),
        x=read_as(stage.x, arithmetic=FLOAT32.name if scales_x else PAIRS[dtype], vec=own),
        rows=axis_layout(_SPREAD_ROWS if choice.rows > 1 else [], row_steps),
        columns=axis_layout(column_terms, column_steps),
        ks=axis_layout([(1, QUAD, own), (beside * WARP, deep, warp_span)]),
        pieces=tuple(map(Const, range(0, warp_span, PIECE))),
        blocks=tuple(map(Const, range(0, PIECE, matmul.weight.block_size if form.has_blocks else PIECE))),
        accumulate=Function(f"templates.quantized.warps.scaling_{choice.scaling}"),
        settle=Function(f"templates.quantized.warps.{'settle_int8' if scales_x else 'settle'}"),
        kind=Tag(stage.real._replace(dtype=kind.name)),
        origin=Const(origin),
        centre=Real(-origin, FLOAT32),
        gain=Real(1 / (BYTE_UNITS[kind] if is_byte else unit), FLOAT32),
        sums=Tag((FLOAT32.name, len(column_steps), 2 * len(row_steps))),
        sums_by_16=Tag((FLOAT32.name, len(column_steps) // 2, 4 * len(row_steps))),
        row_sums=Tag((FLOAT32.name, len(row_steps), 1)),
        shares=shares._replace(matrix=shares.matrix._replace(address=Const(offset))),
    ), offset + share_bytes


def _warpgroup_tiling(matmul: MatmulTask, choice: Choice, vec: int) -> WarpgroupTiling:
    """A thread takes two neighbouring rows of the weight, so that its sums are neighbours in `y`."""
    column_terms, depth = [(QUAD, choice.threads // QUAD, 2)], choice.pieces * PIECE
    row_steps = [first + element for first in range(0, CHUNK_ROWS, 8) for element in (0, 1)]
    vectors = [(row, column) for row in row_steps for column in range(0, 2, vec)]
    return WarpgroupTiling(
        threads=Const(choice.threads),
        columns=axis_layout(column_terms, (0, 1)),
        ks=axis_layout([QUAD_COLUMNS]),
        steps=tuple(map(Const, range(0, choice.span, depth))),
        pieces=tuple(map(Const, range(0, depth, PIECE))),
        box_bytes=Const(choice.rows * LINE_BYTES),
        kind=Tag(Wgmma(matmul.x.dtype.name, depth, None, Boxes(choice.rows))),
        sums=Tag((FLOAT32.name, 2, choice.rows // QUAD)),
        layout=layout([QUAD_COLUMNS], column_terms, vectors),
    )
