"""Brings a quantised weight and `x` into a stage of shared memory."""

from typing import Any

from numba import cuda

from nkern.cuda.params.matmul import WorkTile
from nkern.cuda.params.quantized import Copy, Plane, Staging, TmaCopy
from nkern.cuda.params.views import Cursor
from nkern.cuda.primitives.fetching import cp_async_zfill, prefetch_vectors
from nkern.cuda.primitives.hopper import prefetch_tensor_map, tensor_map, tma_load, tma_prefetch
from nkern.cuda.primitives.layout import located, placed
from nkern.cuda.primitives.memory import store
from nkern.cuda.primitives.threads import mbarrier_expect_tx
from nkern.cuda.primitives.tile import as_integer, as_tile, static_map
from nkern.cuda.templates.dequant import moved_plane, multiplied_out, stored_factors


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
    """It arrives once at the mbarrier."""
    lines, box_bytes = copy.target.matrix, copy.target.boxing.box_bytes
    mbarrier_expect_tx(mbarrier, span // copy.box_k * box_bytes)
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
def prefetch_map(copy: TmaCopy) -> None:
    prefetch_tensor_map(tensor_map(copy.map))


@cuda.jit(device=True, forceinline=True)
def prefetch_boxes(copy: TmaCopy, work: WorkTile, length: int) -> None:
    """Those of the weight's first `length` of K. Memory would be idle between two kernels."""
    if copy.follows[1]:
        for box in range(work.start // copy.box_k, min(work.start + length, work.stop) // copy.box_k):
            tma_prefetch(tensor_map(copy.map), box * (copy.target.matrix.pitch // 2), _first_row(copy, work), 0, 0)


@cuda.jit(device=True, forceinline=True)
def prefetch_factors(plane: Plane, staging: Staging, work: WorkTile) -> None:
    layout = staging.factor_layout
    prefetch_vectors(located(plane, placed(layout.rows, work.column), placed(layout.columns, work.start)))
