"""An attention task's batch, operands and scratch, as its kernels take them."""

from nkern.core import symbolic
from nkern.core.dtypes import UINT8, DType
from nkern.cpu.launch import operands
from nkern.cpu.launch.blocks import CHUNK_TERMS, PADDING, TILE_ROWS
from nkern.cpu.launch.operands import register_lanes, unrolled, vector_lanes
from nkern.cpu.params.attention import Batch, Indices, Mask, Paging, Scoring, Scratch, Shares, Workspace
from nkern.cpu.params.matmul import RegisterTile
from nkern.cpu.params.rows import Line
from nkern.cpu.runtime import threads
from nkern.ir import attention as ir
from nkern.ir.operand import Access, Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Address, Const, Real


def batch_of(
    q: Operand, k: Operand, v: Operand, sequences: Operand | None, paging: ir.Paging | None, band: tuple[int, int]
) -> Batch:
    def indices(x: Operand | None) -> Indices:
        return Indices(Address.of(x or q), *((x.strides[0], x.strides[-1], x.dtype.itemsize) if x else (0, 0, 0)))

    pages = Paging(indices(None), indices(None), 0, 0, 0)
    if paging:
        pages = Paging(indices(paging.table), indices(paging.lengths), paging.pages, paging.page_size, paging.capacity)
    heads = k.shape[2], q.shape[2] // k.shape[2], k.shape[3], v.shape[3]
    return Batch((sequences or q).shape[0], q.shape[1], k.shape[1], indices(sequences), pages, *band, *heads)


def scoring_of(scores: ir.Scores, real: DType) -> Scoring:
    def mask_of(x: Operand | None, is_shift: bool) -> Mask | None:
        if not x:
            return None
        return Mask(by_head(x.permuted([0, 2, 1, 3]), real), Const(x.dtype == UINT8), Const(is_shift))

    is_capped = scores.softcap is not None
    numbers = Real(scores.scale, real), Real(1.0 if scores.softcap is None else scores.softcap, real), int(is_capped)
    return Scoring(*numbers, (mask_of(scores.mask, False), mask_of(scores.shift, True)))


def by_head(x: Operand, real: DType, access: Access | None = None) -> Line:
    """An operand of (entries, tokens, heads, channels)."""
    line = operands.matrices(x, vector_lanes(real), access, real)
    return line._replace(jumps=(x.strides[0], x.strides[2]), pitch=x.strides[1])


def statistic(x: Operand | None, q: Operand, real: DType) -> Line:
    """One number for each row. Whether it is there is a run-time value, its `extra_size`."""
    stand_in = Operand("absent", q.arg, real, (1, 1, 1), (0, 0, 0))
    return by_head((x or stand_in).unsqueezed(), real, "broadcast")._replace(extra_size=int(x is not None))


def shares_of(items: int, terms: int, splits: int = 1, extent: int = 1) -> Shares:
    """For so many multiplications in all."""
    return Shares(items, threads.worth(symbolic.apply(min, items, terms // CHUNK_TERMS)), splits, extent)


def scratch_of(x: Operand) -> Scratch:
    wide, narrow = vector_lanes(x.dtype), register_lanes(x.dtype)
    return Scratch(operands.scratch(x, wide), operands.scratch(x, narrow), operands.scratch(x, wide, "broadcast"))


def workspace(plan: Plan, shares: Shares, wide_rows: int, panel_rows: int) -> Workspace:
    real, lanes = plan.arithmetic, vector_lanes(plan.arithmetic)
    wide = plan.scratch((shares.chunks, wide_rows, ir.LARGEST_HEAD + PADDING), real)
    panels = plan.scratch((shares.chunks, panel_rows, lanes), real)
    tile = RegisterTile(unrolled(TILE_ROWS), None, Const(lanes), (Real(0.0, real),) * TILE_ROWS, None)
    return Workspace(scratch_of(wide), scratch_of(panels), tile, unrolled(register_lanes(real)))
