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


@cuda.jit(device=True, forceinline=True)
def first_chunk(batch: SequenceWork, table: Matrix | None, sequence: int, size: int) -> int:
    """The number of a sequence's first chunk of `size` tokens: see `VarlenBatch.chunks`."""
    if table is None:
        return sequence * ((batch.length.size + size - 1) // size)
    return entry(table, sequence, 0, 0) // size + sequence


@cuda.jit(device=True, forceinline=True)
def chunk_tokens(batch: SequenceWork, sequences: int, chunk: int, size: int) -> tuple[int, int]:
    """The first token of a chunk, and the end of its sequence. An unused number has no tokens."""
    sequence, earlier = chunk_place(batch, sequences, chunk, size)
    start = entry(batch.table, sequence, 0, sequence * batch.length.size)
    return start + earlier * size, start + entry(batch.table, sequence, 1, batch.length.size)


@cuda.jit(device=True, forceinline=True)
def chunk_place(batch: SequenceWork, sequences: int, chunk: int, size: int) -> tuple[int, int]:
    """A chunk's sequence, and how many of its chunks come before."""
    sequence, beyond = 0, sequences
    while beyond - sequence > 1:
        middle = sequence + beyond >> 1
        if first_chunk(batch, batch.table, middle, size) <= chunk:
            sequence = middle
        else:
            beyond = middle
    return sequence, chunk - first_chunk(batch, batch.table, sequence, size)
