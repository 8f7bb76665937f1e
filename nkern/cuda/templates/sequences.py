"""Where a sequence lies."""

from numba import cuda

from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.matmul import WorkTile
from nkern.cuda.params.scan import SequenceWork
from nkern.cuda.primitives.layout import at, divided, single
from nkern.cuda.primitives.memory import load_index
from nkern.cuda.primitives.tile import as_integer


@cuda.jit(device=True, forceinline=True)
def sequence_work(batch: SequenceWork, number: int) -> WorkTile:
    """With the slot as its batch, the part as its head, and the tokens from `start` to `stop`."""
    sequence, part = divided(number, batch.parts)
    start = entry(batch.table, sequence, 0, sequence * batch.length.size)
    stop = start + entry(batch.table, sequence, 1, batch.length.size)
    return WorkTile(entry(batch.table, sequence, 2, sequence), part, 0, 0, 0, start, stop)


@cuda.jit(device=True, forceinline=True)
def entry(table: Matrix | None, row: int, column: int, default: int) -> int:
    if table is None:
        return default
    return as_integer(load_index(at(table, single(row), single(column))))


@cuda.jit(device=True, forceinline=True)
def ending(matrix: Matrix, stop: int) -> Matrix:
    return Matrix(matrix.address, matrix.jumps, matrix.pitch, matrix.step, stop, matrix.columns, matrix.spec)
