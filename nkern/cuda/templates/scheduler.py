"""From a block's number to its tile of the result."""

from numba import cuda

from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.matmul import TileScheduler, WorkTile
from nkern.cuda.primitives.layout import divided, moved


@cuda.jit(device=True, forceinline=True)
def work_tile(scheduler: TileScheduler, number: int) -> WorkTile:
    number, tile = divided(number, scheduler.tiles)
    swizzle, tile = divided(tile, scheduler.swizzle_tiles)
    along, down = divided(
        tile, scheduler.swizzle_height if swizzle < scheduler.whole_swizzles else scheduler.last_height
    )
    number, part = divided(number, scheduler.split_k)
    batch, head = divided(number, scheduler.heads)
    row, start = (swizzle * scheduler.swizzle_height.size + down) * scheduler.tile_rows, part * scheduler.k_per_split
    column, stop = along * scheduler.tile_columns, min(start + scheduler.k_per_split, scheduler.size_k)
    return WorkTile(batch, head, part, row, column, start, stop)


@cuda.jit(device=True, forceinline=True)
def selected(matrix: Matrix, work: WorkTile) -> Matrix:
    return moved(matrix, distance_to(matrix, work))


@cuda.jit(device=True, forceinline=True)
def distance_to(matrix: Matrix, work: WorkTile) -> int:
    return work.batch * matrix.jumps[0] + work.head * matrix.jumps[1] + work.k_split * matrix.jumps[2]
