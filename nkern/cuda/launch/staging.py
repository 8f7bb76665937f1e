"""Lays out a stage of shared memory for a quantised weight and `x`, and how it is filled."""

from typing import Any

from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div, ceil_power
from nkern.cuda.launch import layouts
from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.layouts import layout
from nkern.cuda.launch.matmul_tuning import Choice
from nkern.cuda.launch.weights import ahead, in_place, plane_of, planes_of
from nkern.cuda.params.hardware import VECTOR_BYTES
from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.mma import LINE_BYTES, QUAD, SWIZZLE_BYTES
from nkern.cuda.params.quantized import PIECE, Boxing, Copy, Plane, Staging, TmaCopy, Weights
from nkern.cuda.params.views import AccessSpec
from nkern.cuda.runtime.kernel import TensorMap
from nkern.ir.formats import Weight
from nkern.ir.operand import Operand
from nkern.jit.arguments import Const, Tag

_LONGEST_LINE = 512  # Bytes, for TMA.
_WIDEST_FACTORS = 8  # They lie in one super-block.
_ONE_RUN = Tag((0,))


class Stage:
    """`threads` fill it, with TMA's help if they may. `x` comes first."""

    def __init__(self, x: Operand, choice: Choice, capability: int, threads: int, has_tma: bool) -> None:
        self.real = AccessSpec(FLOAT32.name, FLOAT32.name, capability)
        self.nbytes = 0
        self.maps: list[TensorMap] = []
        self._span, self._columns, self._threads, self._has_tma = choice.span, choice.columns, threads, has_tma
        self._copies: list[Copy] = []
        self._tma_copies: list[TmaCopy] = []
        self.x = self._copied(x, choice.rows, 1, (1, 0))

    def staging(self, weight: Weight, shared_pieces: bool) -> Staging:
        """With `shared_pieces`, a thread decodes two neighbours of every eight, and otherwise eight neighbours."""

        def staged(operand: Operand, cover: int) -> Plane:
            by_row = operand.strides[0] != 0
            plane = self._copied(operand, self._columns if by_row else 1, cover, (0, int(by_row)))
            if shared_pieces and cover == 1:
                eight = 8 * operand.dtype.itemsize
                return read_as(plane, vec=2)._replace(runs=Tag(tuple(range(0, QUAD * eight, eight))))
            return _by_pieces(plane, PIECE) if shared_pieces else read_as(plane, vec=PIECE // QUAD)

        planes = tuple(operand and staged(operand, cover) for operand, cover in planes_of(weight))
        source, moves, targets = self._factors(weight)
        scales, offsets = (each and _for_reading(each, shared_pieces) for each in targets)
        coding = source.coding._replace(scale_zero=Const(0), exact=Const(False))
        return Staging(
            source=source,
            staged=Weights(planes, (scales, None, offsets, None), (), source.decoder, coding),
            copies=tuple(self._copies),
            tma_copies=tuple(self._tma_copies),
            factor_layout=moves,
            factor_targets=targets,
            span=Const(self._span),
        )

    def _copied(self, operand: Operand, rows: int, cover: int, follows: tuple[int, int]) -> Plane:
        """Where `rows` rows of it lie in the stage. One that is broadcast has only one."""
        size, width, origin = operand.dtype.itemsize, self._span // cover, tuple(map(Const, follows))
        line = min(width * size, LINE_BYTES if rows > 1 else _LONGEST_LINE)
        vec = widest_vec(min(VECTOR_BYTES // size, width), operand.shape[-1], operand)
        spec, swizzle = self.real._replace(vec=vec), line - VECTOR_BYTES if VECTOR_BYTES < line <= LINE_BYTES else 0
        lines = layouts.shared(self._taken(rows * width * size), line, spec, operand.dtype)
        target = Plane(lines, Const(cover), _ONE_RUN, Boxing(Const(rows * line), Const(swizzle)))
        if self._has_tma and vec * size == VECTOR_BYTES:
            self._tma_copies.append(TmaCopy(Tag(len(self.maps)), target, Const(line // size * cover), origin))
            height, pitch = operand.shape[-2], operand.strides[-2] if operand.shape[-2] > 1 else VECTOR_BYTES
            sizes, strides = (operand.shape[-1] * size // 2, height, 1, 1), (pitch, VECTOR_BYTES, VECTOR_BYTES)
            self.maps.append(TensorMap(operand.arg, operand.offset, sizes, strides, (line // 2, rows, 1, 1)))
        else:
            moves, tile = self._moves(rows, vec * cover), (int(rows == 1), width)
            source = plane_of(operand, ahead(spec), tile, cover)
            self._copies.append(Copy(source, _limited(target, rows, moves), moves, origin))
        return target

    def _factors(self, weight: Weight) -> tuple[Weights, ThreadLayout, tuple[Any, ...]]:
        """Those of a block that is longer than a stage are repeated in each."""
        rows, ahead_of_k = self._columns, not self._has_tma  # A ring fetches them a stage early, and so beyond K.
        source = in_place(weight, self.real, self.real, (rows, 0 if ahead_of_k else self._span))
        if not weight.format.has_blocks:
            return source, self._moves(rows, self._span), (None, None)
        block, planes = min(weight.block_size, self._span), weight.planes
        count = self._span // block
        widest = min(_WIDEST_FACTORS, count, ceil_power(ceil_div(rows * count, self._threads)))
        vec = widest_vec(
            widest if block == weight.block_size else 1, planes.scales.shape[1], planes.scales, planes.offsets
        )
        factors = tuple(each and read_as(each, vec=1 if i % 2 else vec) for i, each in enumerate(source.factors))
        moves = self._moves(rows, vec * block)
        pitch = (ceil_div(count * FLOAT32.itemsize, VECTOR_BYTES) | 1) * VECTOR_BYTES  # Rows lie in different banks.

        def table() -> Plane:
            matrix = layouts.shared(
                self._taken(rows * pitch, VECTOR_BYTES), pitch, self.real._replace(vec=vec), FLOAT32
            )
            return _limited(Plane(matrix, Const(block), _ONE_RUN), rows, moves)

        if rows % moves.rows.low.count.value:
            factors = tuple(
                each and each._replace(matrix=each.matrix._replace(rows=weight.shape[0])) for each in factors
            )
        return source._replace(factors=factors), moves, (table(), planes.offsets and table())

    def _moves(self, rows: int, length: int) -> ThreadLayout:
        """Of vectors that cover `length` of K. Those of one thread lie along a row, so that they share an address."""
        across = min(self._span // length, max(self._threads // rows, LINE_BYTES // VECTOR_BYTES))
        down = self._threads // across
        vectors = [(row, k) for row in range(0, rows, down) for k in range(0, self._span, across * length)]
        return layout([(across, down, 1)], [(1, across, length)], vectors)

    def _taken(self, nbytes: int, alignment: int = SWIZZLE_BYTES) -> int:
        offset = aligned(self.nbytes, alignment)
        self.nbytes = offset + nbytes
        return offset

    @property
    def stride(self) -> int:
        """From one stage to the next."""
        return aligned(self.nbytes)


def aligned(nbytes: int, alignment: int = SWIZZLE_BYTES) -> int:
    return ceil_div(nbytes, alignment) * alignment


def read_as(plane: Plane, **changes: Any) -> Plane:
    """With these `changes` to its AccessSpec. In a stage, every row is there to be read."""
    spec = plane.matrix.spec.value
    rows = None if spec.space == "shared" else plane.matrix.rows
    return plane._replace(matrix=plane.matrix._replace(spec=Tag(spec._replace(**changes)), rows=rows))


def _for_reading(table: Plane, shared_pieces: bool) -> Plane:
    blocks = PIECE // table.cover.value
    return _by_pieces(table, blocks) if shared_pieces and blocks > 1 else read_as(table, vec=1)


def _by_pieces(plane: Plane, vec: int) -> Plane:
    """So that all the threads of a quad read the whole of their piece."""
    plane, step = read_as(plane, vec=vec), PIECE // plane.cover.value * plane.matrix.step.value
    return plane._replace(matrix=plane.matrix._replace(step=Const(step)), cover=Const(PIECE))


def _limited(target: Plane, rows: int, moves: ThreadLayout) -> Plane:
    """With a mask, if there are threads to spare."""
    if rows % moves.rows.low.count.value:
        return target._replace(matrix=target.matrix._replace(rows=Const(rows)))
    return target
