"""The launch of the template of chunks, and what lies where in its shared memory."""

from collections.abc import Iterable
from typing import Any

from nkern.core.dtypes import FLOAT32, DType
from nkern.core.strides import ceil_div
from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.heads import by_head, transform_of
from nkern.cuda.launch.layouts import Terms, layout, matrix, radix, real_spec, shared
from nkern.cuda.launch.sequences import batch_of
from nkern.cuda.params.hardware import AMPERE, VECTOR_BYTES, WARP
from nkern.cuda.params.mma import QUAD, QUAD_COLUMNS, QUAD_ROWS
from nkern.cuda.params.scan import KEYS, LANE_KEYS, PIECE, PIECE_LANES, SLAB, Chunks, Exchange, Piece, Share, Slab, Walk
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch, shared_room
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixBwdTask
from nkern.jit.arguments import Const, Function

_INTERVALS = 128, 64, 32, 16  # With the first, a head of 64 needs no more scratch than its 16-bit inputs take.
_OWN_KEYS, _OWN_VALUES = KEYS // 8, SLAB // QUAD
"""A thread's share of a warp's accumulator. Which keys its rows stand for is free, so they are neighbours."""
_KEY_TERM = QUAD, 8, _OWN_KEYS
_PADDING = 4  # Numbers after a row of shared memory, so that neighbouring rows start in other banks.

Region = tuple[int, int, int, DType]
"""Of shared memory: its offset in bytes, its pitch in elements, its rows for each piece, and its dtype."""


class Memory:
    """A block's shared memory. What is traded before and after the loop over slabs lies over them and the edges."""

    def __init__(self, loader: Loader, dtype: DType, values: list[Operand], interval: int) -> None:
        """`values` are those of the state's terms, and then those of its gradient's."""
        self.values, self.interval, self.spec = values, interval, real_spec(loader, dtype)
        self.pieces, self.rows = pieces, rows = interval // PIECE, len(values) // 2 * PIECE
        self.threads, self.buffer_bytes = pieces * PIECE_LANES, 0
        self._slabs: list[Region] = []
        for operand in values:
            pitch = SLAB + VECTOR_BYTES // operand.dtype.itemsize
            self._slabs.append((self.buffer_bytes, pitch, PIECE, operand.dtype))
            self.buffer_bytes += interval * pitch * operand.dtype.itemsize
        side_bytes = pieces * KEYS * SLAB * dtype.itemsize
        edges_at = 2 * self.buffer_bytes + pieces * KEYS * dtype.itemsize
        self._decays: Region = 2 * self.buffer_bytes, KEYS, 1, dtype
        self._edges = [(edges_at + side * side_bytes, WARP * _OWN_VALUES, _OWN_KEYS, dtype) for side in range(2)]
        self._traded: Region = edges_at, KEYS + _PADDING, 2 * rows + QUAD, dtype
        self._gram: Region = 0, rows + _PADDING, rows, dtype
        self.nbytes = edges_at + max(2 * side_bytes, pieces * self._traded[1] * self._traded[2] * dtype.itemsize)
        walkers = min(self.threads // WARP, _OWN_KEYS)  # Warps, which share out a thread's keys of every edge.
        self._walker, self._walked = (WARP, walkers, 1), range(0, _OWN_KEYS, walkers)

    def copies(self) -> tuple[tuple[Share, Share], ...]:
        def copy(operand: Operand, region: Region) -> tuple[Share, Share]:
            vec = widest_vec(VECTOR_BYTES // operand.dtype.itemsize, operand.shape[2], operand)
            across, down = SLAB // vec, self.threads // (SLAB // vec)
            own = [(across, down, 1)], [(1, across, vec)], [(token, 0) for token in range(0, self.interval, down)]
            return Share(by_head(operand, self.spec, vec, SLAB), layout(*own)), self._share(region, vec, *own)

        return tuple(map(copy, self.values, self._slabs))

    def slab(self, product: Function) -> Slab:
        """An edge lies as a warp holds it: a row for each of a thread's keys, with every thread's values."""

        def by_side(vec: int, down: Any, across: Any, places: list[tuple[int, int]]) -> tuple[tuple[Share, ...], ...]:
            shares = tuple(self._by_warp(region, vec, [down], [across], places) for region in self._slabs)
            return shares[: len(shares) // 2], shares[len(shares) // 2 :]

        keys, eights = [(key, 0) for key in range(_OWN_KEYS)], range(0, SLAB, 8)
        return Slab(
            edges=tuple(self._by_warp(each, _OWN_VALUES, [], [(1, WARP, _OWN_VALUES)], keys) for each in self._edges),
            product=product,
            rows=by_side(2, QUAD_ROWS, QUAD_COLUMNS, [(0, column) for column in eights]),
            columns=by_side(1, QUAD_COLUMNS, QUAD_ROWS, [(token, column) for token in range(2) for column in eights]),
        )

    def checkpoints(self, operand: Operand) -> Share:
        vec = widest_vec(2, operand.shape[3], operand)
        places = ((key, eight + j) for key in self._walked for eight in range(0, SLAB, 8) for j in range(0, 2, vec))
        own = layout([_KEY_TERM, self._walker], [QUAD_COLUMNS], places)
        return Share(matrix(operand, self.spec._replace(vec=vec), (KEYS, SLAB)), own)

    def walk(self) -> Walk:
        own = [self._walker], [(1, WARP, _OWN_VALUES)], [(key, 0) for key in self._walked]
        return Walk(
            pieces=tuple(map(Const, range(self.pieces))),
            edges=tuple(self._share(region, _OWN_VALUES, *own) for region in self._edges),
            decays=self._share(self._decays, 1, [], [_KEY_TERM, self._walker], ((0, key) for key in self._walked)),
        )

    def exchange(self) -> Exchange:
        def traded(by_lane: int, rows: Iterable[int]) -> Share:
            return self._by_warp(self._traded, _OWN_KEYS, [(1, QUAD, by_lane)], [_KEY_TERM], ((row, 0) for row in rows))

        terms = range(0, self.rows, PIECE)
        return Exchange(
            sides=tuple(
                traded(2, (first + m + token for m in terms for token in range(2))) for first in (0, self.rows)
            ),
            both=traded(1, [2 * self.rows]),
            gram=self._by_warp(self._gram, 2, [QUAD_ROWS], [QUAD_COLUMNS], ((m, n) for m in terms for n in terms)),
        )

    def piece(self) -> Piece:
        def own(region: Region, vec: int, across: Terms, places: Iterable[tuple[int, int]]) -> Share:
            return self._share(region, vec, [(PIECE_LANES, self.pieces, region[2])], across, places)

        def by_key(region: Region, first: int, count: int) -> Share:
            return own(region, LANE_KEYS, [(1, PIECE_LANES, LANE_KEYS)], ((first + row, 0) for row in range(count)))

        rows = range(self.rows)
        return Piece(
            steps=tuple(map(Const, range(PIECE))),
            terms=tuple(map(Const, rows[::PIECE])),
            sides=tuple(by_key(self._traded, first, self.rows) for first in (0, self.rows)),
            both=by_key(self._traded, 2 * self.rows, QUAD),
            decay=by_key(self._decays, 0, 1),
            row=own(self._gram, 4, [], ((0, column) for column in rows[::4])),
            column=own(self._gram, 1, [], ((row, 0) for row in rows)),
            diagonal=own(self._gram, 1, [], ((row, row % PIECE) for row in rows)),
        )

    def _by_warp(
        self, region: Region, vec: int, down: Terms, across: Terms, places: Iterable[tuple[int, int]]
    ) -> Share:
        """In the first of a warp's two pieces."""
        return self._share(region, vec, [(WARP, self.pieces // 2, 2 * region[2]), *down], across, places)

    def _share(self, region: Region, vec: int, down: Terms, across: Terms, places: Iterable[tuple[int, int]]) -> Share:
        offset, pitch, rows, dtype = region
        found = shared(
            offset, pitch * dtype.itemsize, self.spec._replace(vec=vec), dtype, rows * pitch * dtype.itemsize
        )
        return Share(found, layout(down, across, places))


def memory_for(loader: Loader, dtype: DType, values: list[Operand]) -> Memory:
    """With the most tokens between checkpoints that fit."""
    options = (Memory(loader, dtype, values, interval) for interval in _INTERVALS)
    return next(memory for memory in options if memory.nbytes <= shared_room(loader.capability))


def over_chunks(plan: Plan[CudaDevice], task: TimeMixBwdTask, memory: Memory, checkpoints: list[Operand]) -> None:
    spec, (chunks, heads, size, _) = memory.spec, checkpoints[0].shape
    product = "on_tensor_cores" if task.arithmetic == FLOAT32 and spec.capability >= AMPERE else "plainly"
    block = Chunks(
        sequences=task.varlen.count,
        groups=radix(ceil_div(size, KEYS)),
        size=size,
        interval=Const(memory.interval),
        checkpoints=tuple(map(memory.checkpoints, checkpoints)),
        copies=memory.copies(),
        buffer_bytes=Const(memory.buffer_bytes),
        slab=memory.slab(Function(f"templates.chunks.{product}")),
        walk=memory.walk(),
        exchange=memory.exchange(),
        piece=memory.piece(),
    )

    def by_key(operand: Operand, number: Const | None = None) -> Share:
        vec = widest_vec(LANE_KEYS, size, operand)
        places = ((token, key) for token in range(PIECE) for key in range(0, LANE_KEYS, vec))
        own = layout([(PIECE_LANES, memory.pieces, PIECE)], [(1, PIECE_LANES, LANE_KEYS)], places)
        return Share(by_head(operand, spec, vec, KEYS), own, number)

    names = [name for name in task.inputs if name != "v"]
    batch = batch_of(spec, task.varlen, task.varlen.table, chunks, heads, memory.threads)
    tree = (
        batch,
        block,
        *(Function(f"kernels.time_mix.{name}_v{task.version}") for name in ("terms", "gradients")),
        tuple((by_key(task.inputs[name]), transform_of(name)) for name in names),
        tuple(by_key(task.gradients[name], Const(number)) for number, name in enumerate(names)),
    )
    call = calling("templates.chunks.run_chunks", tree)
    launch(plan, call, Block(memory.threads, 1, memory.nbytes), batch.count * block.groups.size)
