"""Where a sequence lies."""

from nkern.cuda.memory import load_index
from nkern.cuda.products.places import at, divided, single
from nkern.cuda.products.records import Job, Matrix
from nkern.cuda.scans.records import Batch
from nkern.cuda.tile import as_integer, inlined


@inlined
def sequence_job(batch: Batch, number: int) -> Job:
    """With the slot as its batch, the part as its head, and the tokens from `start` to `stop`."""
    sequence, part = divided(number, batch.parts)
    start = entry(batch.table, sequence, 0, sequence * batch.length.size)
    stop = start + entry(batch.table, sequence, 1, batch.length.size)
    return Job(entry(batch.table, sequence, 2, sequence), part, 0, 0, 0, start, stop)


@inlined
def entry(table: Matrix | None, row: int, column: int, default: int) -> int:
    if table is None:
        return default
    return as_integer(load_index(at(table, single(row), single(column))))


@inlined
def ending(matrix: Matrix, stop: int) -> Matrix:
    return Matrix(matrix.address, matrix.jumps, matrix.pitch, matrix.step, stop, matrix.columns, matrix.form)
