"""Brings a quantised weight and `x` into a stage of shared memory."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Place
from nkern.cuda.params.matmul import TileScheduler, WorkTile
from nkern.cuda.params.quantized import Copy, Plane, Staging, TmaCopy
from nkern.cuda.params.views import Cursor
from nkern.cuda.primitives.fetching import cp_async_zfill, prefetch
from nkern.cuda.primitives.hopper import prefetch_tensor_map, tensor_map, tma_load
from nkern.cuda.primitives.layout import located, placed, single
from nkern.cuda.primitives.memory import store
from nkern.cuda.primitives.threads import block_index, thread_index
from nkern.cuda.primitives.tile import as_integer, as_tile, static_map
from nkern.cuda.templates.dequant import moved_plane, multiplied_out, stored_factors
from nkern.cuda.templates.scheduler import work_tile


@cuda.jit(device=True, forceinline=True)
def start_copies(staging: Staging, work: WorkTile, k: int, memory: int) -> None:
    """What lies beyond a source is 0 in the stage, here as with TMA."""
    static_map(_start_copy, staging.copies, (work, k, memory))


@cuda.jit(device=True, forceinline=True)
def _start_copy(copy: Copy, work: WorkTile, k: int, memory: int) -> None:
    source = located(copy.source, placed(copy.layout.rows, _first_row(copy, work)), placed(copy.layout.columns, k))
    cp_async_zfill(source, _in_stage(copy.target, copy.layout, memory))


@cuda.jit(device=True, forceinline=True)
def start_tma_copy(copy: TmaCopy, work: WorkTile, k: int, span: int, memory: int, mbarrier: int) -> None:
    lines, box_bytes = copy.target.matrix, copy.target.boxing.box_bytes
    first, row = as_integer(as_tile(k) // copy.box_k), _first_row(copy, work)
    for box in range(span // copy.box_k):
        target = memory + lines.address + box * box_bytes
        tma_load(target, mbarrier, tensor_map(copy.map), (first + box) * (lines.pitch // 2), row, 0, 0)


@cuda.jit(device=True, forceinline=True)
def _first_row(copy: Copy | TmaCopy, work: WorkTile) -> int:
    return work.row * copy.follows[0] + work.column * copy.follows[1]


@cuda.jit(device=True, forceinline=True)
def fetch_factors(staging: Staging, row: int, k: int) -> Any:
    """For `put_factors`. Nothing waits for them until then."""
    layout = staging.factor_layout
    return stored_factors(staging.source, placed(layout.rows, row), placed(layout.columns, k))


@cuda.jit(device=True, forceinline=True)
def put_factors(staging: Staging, fetched: Any, memory: int) -> None:
    scales, offsets = static_map(_in_stage, staging.factor_targets, (staging.factor_layout, memory))
    _put(scales, offsets, staging, fetched)


@cuda.jit(device=True, forceinline=True)
def _put(scales: Cursor | None, offsets: Cursor | None, staging: Staging, fetched: Any) -> None:
    if scales is not None:
        scale, offset = multiplied_out(staging.source, fetched)
        store(scales, scale)
        store(offsets, offset)


@cuda.jit(device=True, forceinline=True)
def _in_stage(plane: Plane, layout: Any, memory: int) -> Cursor:
    return located(moved_plane(plane, memory), placed(layout.rows, 0), placed(layout.columns, 0))


@cuda.jit(device=True, forceinline=True)
def prefetch_weights(scheduler: TileScheduler, staging: Staging, threads: int) -> None:
    """The start of each row of the block's first weights. Memory would be idle between two kernels."""
    share = threads // scheduler.tile_columns  # A warp starts its threads' fetches one by one.
    row = thread_index() // share
    if block_index() < staging.early_blocks and row < scheduler.tile_columns and thread_index() % share == 0:
        work, weights = work_tile(scheduler, block_index()), staging.source
        wanted = single(work.column + row), work.start, min(work.stop - work.start, staging.early_k)
        static_map(_fetch_row, weights.factors, wanted)
        _fetch_row(weights.planes[0], *wanted)


@cuda.jit(device=True, forceinline=True)
def _fetch_row(plane: Plane, n: Place, k: int, length: int) -> None:
    prefetch(located(plane, n, single(k)), length // plane.cover * plane.matrix.step)


@cuda.jit(device=True, forceinline=True)
def prefetch_map(copy: TmaCopy) -> None:
    prefetch_tensor_map(tensor_map(copy.map))
