"""A task's rows cut into chunks, and a map's or a row kernel's operands and axes as the tuples that it takes."""

from nkern.core import strides
from nkern.cpu.params import host
from nkern.cpu.params.rows import AccessSpec, Grid, Line
from nkern.cpu.runtime import threads
from nkern.ir.operand import Operand
from nkern.ir.task import GridTask
from nkern.jit.arguments import Address, Const, Tag, padded

CHUNK = 1 << 15  # Elements that are worth a thread's while.
MOST_CHUNKS = 256
_USUAL_RANK = 3
WIDE_VECTOR_BYTES = 4 * host.REGISTER_BYTES  # These kernels hold few Vectors at once, and gain from four chains.


def chunks_for(size: int) -> int:
    return min(max(size // CHUNK, 1), MOST_CHUNKS)


def rows_by_thread(rows: int, width: int, lanes: int, shares: int) -> tuple[Grid, int]:
    """A grid for so many shares of work, with a chunk for each thread, and how many chunks that is."""
    share = strides.ceil_div(rows, threads.worth(shares))
    return Grid(rows, width, None, Const(lanes), share), strides.ceil_div(rows, share)


def grid_of(task: GridTask, lanes: int, share: int) -> Grid:
    spans = padded(strides.spans(task.shape[:-1]), _USUAL_RANK - 1, 1)
    return Grid(task.rows, task.width, spans, Const(lanes), share)


def line_of(task: GridTask, operand: Operand, lanes: int) -> Line:
    access, step = operand.access, operand.strides[-1]
    if operand.is_interleaved:
        access, step, lanes = "contiguous", operand.dtype.itemsize, 2 * lanes
    return Line(
        address=Address.of(operand),
        jumps=padded(strides.jumps(operand.shape[:-1], operand.strides[:-1]), _USUAL_RANK, 0),
        step=Const(step) if access in ("contiguous", "broadcast") else step,
        repeat=operand.repeat,
        extra_size=operand.extra_axis.size,
        pitch=operand.extra_axis.stride,
        stop=Const(0),
        spec=Tag(
            AccessSpec(operand.dtype.name, access, lanes, task.arithmetic.name, interleaved=operand.is_interleaved)
        ),
    )
