"""Cuts a task into chunks, and binds it to its compiled kernel."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from nkern import strides
from nkern.cpu import compiler, host, threads
from nkern.cpu.records import Bands, Cut, Form, Grid, Line
from nkern.jit import arguments
from nkern.jit.arguments import Address, Arguments, Fixed, Function, Real, Tag, padded
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import LONGEST_CHAIN, Launch, Operand, Task

_CHUNK = 1 << 15  # Elements that are worth a thread's while.
_MOST_CHUNKS = 256
_MOST_PARTS = 64
_ROWS_A_PART = 16  # The fewest rows that add to one part of a sum, as a thread must clear it first.
_WIDEST_WHOLE_ROW = 1 << 18  # Wider rows no longer fit in a core's cache, and may be too few to go round.
_SEGMENT = 1 << 15
_USUAL_RANK = 3
_TILE_ROWS = 64
_LEAST_ACROSS = 4
_WIDEST_ACROSS = 1 << 13  # A Vector of wider rows no longer fits in a core's cache.
_VECTOR_BYTES = 4 * host.REGISTER_BYTES  # These kernels hold few Vectors at once, and gain from four chains.
_HOPPING = ("movement.take", "movement.fold")
_HOP_BYTES = min(2 * _VECTOR_BYTES, 256)  # Each of their Vectors is looked up or in another row, so they want fewer.
_RUN = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def prepare_map(task: Task) -> Launch:
    size, lanes = task.rows * task.width, _map_lanes(task)
    operands = tuple(operand and _line(task, operand, lanes) for operand in task.operands.values())
    if any(x.is_transposed for x in task.present):
        template, share = "run_tiles", ceil_div(_CHUNK, task.width * _TILE_ROWS) * _TILE_ROWS
        chunks = ceil_div(task.rows, share)
    else:
        template, share = "run_map", ceil_div(size, _chunks(size * _folded(task)) * lanes) * lanes
        chunks = ceil_div(size, share)
    tree = (_grid(task, lanes, share), Function(task.kernel), operands, arguments.extras(task))
    return bind(f"templates.{template}", tree, lanes, chunks)


def prefers_copy(task: Task, operand: Operand) -> bool:
    return operand.is_transposed and not operand.parameter and not _runs_across(task)


def segments(task: Task) -> int:
    return 1 if task.width <= _WIDEST_WHOLE_ROW else min(ceil_div(task.width, _SEGMENT), _MOST_CHUNKS)


def prepare_rows(task: Task) -> tuple[Launch, int]:
    if _runs_across(task):
        return _prepare_across(task), 0
    lanes = _lanes(task, task.width)
    pieces = segments(task)
    most = min(_MOST_PARTS, task.rows // (_ROWS_A_PART * task.period)) if task.summing else _MOST_CHUNKS
    share = ceil_div(task.rows, max(min(task.rows * task.width // _CHUNK, most), 1))
    if task.summing:
        share = min(share, LONGEST_CHAIN * task.period)
    share = ceil_div(share, task.period) * task.period
    parts = ceil_div(task.rows, share)
    # Where the parts are few, each entry of their period is a chunk of its own.
    phases = task.period if parts < _MOST_PARTS and share // task.period * task.width >= _CHUNK // 4 else 1
    if task.totals:
        length = ceil_div(task.width, pieces * lanes) * lanes
        cut = Cut(pieces, length, Fixed(1), Fixed(task.stage), Address.of(task.totals), long=Fixed(1))
    else:
        cut = _uncut(task, lanes)
    operands = (
        *(x and _line(task, x, lanes) for x in task.inputs.values()),
        *(_line(task, y, lanes) if y and task.writing else None for y in task.outputs.values()),
    )
    sums = tuple(_line(task, total, lanes) if total and task.writing else None for total in task.sum_rows())
    reciprocal, grid = Real(1 / task.width, task.arithmetic), _grid(task, lanes, share)
    tree = (grid, cut, task.period, phases, reciprocal, Function(task.kernel), operands, sums, arguments.extras(task))
    return bind("templates.run_rows", tree, lanes, parts * phases * pieces), parts


def _prepare_across(task: Task) -> Launch:
    block_rows = task.shape[-2]
    lanes = _lanes(task, block_rows)
    in_block = ceil_div(block_rows, lanes)
    bands = Bands(task.rows // block_rows * in_block, in_block, block_rows, Fixed(lanes))
    share = ceil_div(bands.count, _chunks(task.rows * task.width))

    def line(x: Operand) -> Line:
        form = Form(x.dtype.name, _across(x).access, lanes, task.arithmetic.name, across=True)
        return _line(task, x, lanes)._replace(step=x.strides[-1], form=Tag(form))

    operands = tuple(x and line(x) for x in (task.operands | task.sums).values())
    reciprocal, grid = Real(1 / task.width, task.arithmetic), _grid(task, 1, share)
    tree = (grid, _uncut(task, 1), bands, reciprocal, Function(task.kernel), operands, arguments.extras(task))
    return bind("templates.run_across", tree, lanes, ceil_div(bands.count, share))


def _runs_across(task: Task) -> bool:
    """Stricter than `Task.lies_across`: to be a Vector's lanes, rows must be neighbours in every operand."""
    if task.summing or task.width > _WIDEST_ACROSS or task.shape[-2] < _LEAST_ACROSS:
        return False
    side_by_side = all(x.repeat == 1 and _across(x).access != "strided" for x in task.present)
    return side_by_side and any(x.is_transposed for x in task.present)


def _across(operand: Operand) -> Operand:
    return operand.view(operand.shape[:-1], operand.strides[:-1])


def _lanes(task: Task, length: int) -> int:
    return min(_VECTOR_BYTES // task.arithmetic.itemsize, max(ceil_power(length), 8))


def _map_lanes(task: Task) -> int:
    size = task.arithmetic.itemsize
    hops = task.kernel in _HOPPING and all(x.access != "strided" for x in task.present)
    return (_HOP_BYTES if hops and task.width * size >= _HOP_BYTES else _VECTOR_BYTES) // size


def _folded(task: Task) -> int:
    """How many elements a map reads for each that it writes."""
    x = task.inputs.get("x")
    return max(x.depth, 1) if x else 1


def _chunks(size: int) -> int:
    return min(max(size // _CHUNK, 1), _MOST_CHUNKS)


def _uncut(task: Task, lanes: int) -> Cut:
    return Cut(Fixed(1), task.width, Fixed(0), Fixed(0), Fixed(0), long=Fixed(task.width > lanes * LONGEST_CHAIN))


def _grid(task: Task, lanes: int, share: int) -> Grid:
    spans = padded(strides.spans(task.shape[:-1]), _USUAL_RANK - 1, 1)
    return Grid(task.rows, task.width, spans, Fixed(lanes), share)


def _line(task: Task, operand: Operand, lanes: int) -> Line:
    access, step = operand.access, operand.strides[-1]
    return Line(
        address=Address.of(operand),
        jumps=padded(strides.jumps(operand.shape[:-1], operand.strides[:-1]), _USUAL_RANK, 0),
        step=Fixed(step) if access in ("contiguous", "broadcast") else step,
        repeat=operand.repeat,
        depth=operand.depth,
        pitch=operand.pitch,
        stop=Fixed(0),
        form=Tag(Form(operand.dtype.name, access, lanes, task.arithmetic.name)),
    )


def bind(template: str, tree: Any, lanes: int, chunks: int) -> Launch:
    """The launch of `template(chunk, *tree)` for each chunk."""
    return _Kernel(arguments.split((tree, Function(template))), lanes, chunks).launch


def record(steps: list[tuple[Launch, list[int]]]) -> Callable[[int], None]:
    calls = [_prepared(launch, addresses) for launch, addresses in steps]

    def replay(stream: int) -> None:
        for call in calls:
            call()

    return replay


def _prepared(launch: Launch, addresses: list[int]) -> Callable[[], None]:
    kernel = getattr(launch, "__self__", None)
    return kernel.at(addresses) if isinstance(kernel, _Kernel) else partial(launch, addresses, 0)


class _Kernel:
    def __init__(self, bound: Arguments, lanes: int, chunks: int) -> None:
        function = compiler.compiled(bound.signature, lanes).address
        assert function is not None
        self._chunks, self._pick = chunks, bound.pick
        self._run = _RUN(function) if chunks == 1 else threads.shared_out(function, _RUN(function))
        self._pack = partial(
            struct.Struct(f"{len(bound.constants)}s{bound.signature.addresses}Q").pack, bound.constants
        )

    def launch(self, addresses: list[int], stream: int) -> None:
        self._run(self._pack(*self._pick(addresses)), 0, self._chunks)

    def at(self, addresses: list[int]) -> Callable[[], None]:
        """The launch with its words already packed."""
        return partial(self._run, self._pack(*self._pick(addresses)), 0, self._chunks)
