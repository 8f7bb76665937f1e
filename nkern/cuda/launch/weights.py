"""A weight as its decoder takes it: where it lies, or by way of a stage of shared memory."""

from nkern.core.dtypes import FLOAT32, DType
from nkern.core.strides import ceil_div
from nkern.cuda.launch import layouts
from nkern.cuda.launch.layouts import layout
from nkern.cuda.launch.matmul_tuning import widest_vec
from nkern.cuda.params.hardware import AMPERE, VECTOR_BYTES
from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.quantized import BIASES, PIECE, CodeSpec, Coding, Copy, Plane, Staging, Weights
from nkern.cuda.params.views import AccessSpec
from nkern.ir.formats import SUPER_BLOCK, Weight
from nkern.ir.operand import Operand
from nkern.jit.arguments import Const, Function, Real, Tag

_NO_FACTORS = (None,) * 4
_LINE_VECTORS = 8  # Of 16 bytes, in a line of the caches.
_ONE_RUN = Tag((0,))


def in_place(weight: Weight, spec: AccessSpec, real: AccessSpec, tile: layouts.Tile) -> Weights:
    """A dense weight is loaded in `spec`, and the others are decoded to `real` numbers."""
    if weight.values:
        return _dense(weight.values, spec, tile)
    (rows, span), form, number = tile, weight.format, real._replace(vec=1)
    masks = rows, int(span > 0 and weight.shape[1] % span == 0)
    planes = tuple(x and _plane(x, real, masks, cover) for x, cover in _planes(weight))
    factors = tuple(x and _plane(x, _ahead(number), masks, cover) for x, cover in _factors(weight))
    by_row = tuple(layouts.matrix(part.unsqueezed(), number, (rows, 1)) for part in weight.per("row"))
    bias, code_spec = BIASES[weight.bits], CodeSpec(weight.bits, form.high_bits, form.zero, form.levels)
    origin = 0 if form.levels else int(bias) + form.zero
    coding = Coding(Tag(code_spec), Real(bias, FLOAT32), Const(origin), Const(form.scale_zero), Const(True))
    decoder = Function(f"kernels.dequant.{'blocks' if form.has_blocks else form.name}")
    return Weights(planes, factors, by_row, decoder, coding)


def _dense(values: Operand, spec: AccessSpec, tile: layouts.Tile = (0, 0)) -> Weights:
    return Weights((_plane(values, spec, tile, 1),), _NO_FACTORS, (), Function("kernels.dequant.dense"), None)


def _planes(weight: Weight) -> list[tuple[Operand | None, int]]:
    """Each with its cover."""
    form, codes = weight.format, (weight.codes, weight.format.codes_per_byte)
    if form.has_blocks:
        return [codes, (weight.planes.high, 8 // (form.high_bits or 8))]
    return [codes, *((part.broadcast((1, weight.shape[1])), 1) for part in weight.per("column"))]


def _factors(weight: Weight) -> list[tuple[Operand | None, int]]:
    if not weight.format.has_blocks:
        return [(None, 1)] * len(_NO_FACTORS)
    planes, covers = weight.planes, (weight.block_size, SUPER_BLOCK) * 2
    return list(zip((planes.scales, planes.super_scales, planes.offsets, planes.super_offsets), covers))


def _plane(operand: Operand, spec: AccessSpec, tile: layouts.Tile, cover: int) -> Plane:
    return Plane(layouts.matrix(operand, spec, tile), Const(cover), _ONE_RUN)


def _ahead(spec: AccessSpec) -> AccessSpec:
    return spec._replace(space="ahead") if spec.capability >= AMPERE else spec


class Stage:
    """Lays out a stage of shared memory that covers `span` of K, and how `threads` fill it."""

    def __init__(self, capability: int, span: int, threads: int, taken: int = 0) -> None:
        self.span, self.threads, self.nbytes = span, threads, taken
        self.real = AccessSpec(FLOAT32.name, FLOAT32.name, capability)

    def copy(self, operand: Operand, rows: int, cover: int, quad_bytes: int, whole: bool = False) -> Copy:
        """Of `rows` rows, of which a quad reads `quad_bytes` at once. `whole` if they need no masks."""
        vec = widest_vec(min(VECTOR_BYTES // operand.dtype.itemsize, self.span // cover), operand.shape[-1], operand)
        spec = self.real._replace(vec=vec)
        source = _plane(operand, _ahead(spec), (int(whole), self.span // cover), cover)
        moves = self._moves(rows, vec * cover)
        return Copy(source, self._placed(operand.dtype, spec, rows, cover, quad_bytes, moves), moves)

    def weights(self, weight: Weight, rows: int, shared_pieces: bool, early: tuple[int, int]) -> Staging:
        """With `shared_pieces`, a thread decodes two neighbours of every eight, and otherwise eight neighbours."""
        own = PIECE // QUAD
        copies: list[Copy] = []
        planes: list[Plane | None] = []
        for operand, cover in _planes(weight):
            if operand is None:
                planes.append(None)
                continue
            lines, piece_bytes = rows if operand.strides[0] else 1, PIECE // cover * operand.dtype.itemsize
            whole, quad_bytes = lines == 1 or weight.shape[0] % rows == 0, 0 if shared_pieces else piece_bytes
            copies.append(self.copy(operand, lines, cover, quad_bytes, whole))
            target = copies[-1].target
            if not shared_pieces:
                planes.append(_read_as(target, own))
            elif cover == 1:
                planes.append(_read_as(target, 2)._replace(runs=Tag(tuple(range(0, piece_bytes, piece_bytes // 4)))))
            else:
                planes.append(_by_pieces(_read_as(target, PIECE)))
        source = in_place(weight, self.real, self.real, (rows, 0))
        source, moves, targets = self._factors(weight, source, rows)
        block = min(weight.block_size, PIECE)
        scales, offsets = (
            each and (_by_pieces(_read_as(each, PIECE // block)) if shared_pieces else _read_as(each, 1))
            for each in targets
        )
        coding = source.coding._replace(scale_zero=Const(0), exact=Const(False))
        staged = Weights(tuple(planes), (scales, None, offsets, None), (), source.decoder, coding)
        return Staging(source, staged, tuple(copies), moves, targets, Const(self.span), Const(self.threads), *early)

    def _factors(self, weight: Weight, source: Weights, rows: int) -> tuple[Weights, ThreadLayout, tuple]:
        """A larger block's are repeated for each piece."""
        if not weight.format.has_blocks:
            return source, self._moves(rows, self.span), (None, None)
        block, planes = min(weight.block_size, PIECE), weight.planes
        widest = min(4, self.span // block, ceil_div(rows * self.span // block, self.threads))
        vec = widest_vec(widest, planes.scales.shape[1], planes.scales, planes.offsets)
        vec = vec if block == weight.block_size else 1
        factors = tuple(each and _read_as(each, 1 if i % 2 else vec) for i, each in enumerate(source.factors))
        spec, moves = self.real._replace(vec=vec), self._moves(rows, vec * block)
        targets = tuple(
            x and self._placed(FLOAT32, spec, rows, block, 0, moves) for x in (planes.scales, planes.offsets)
        )
        return source._replace(factors=factors), moves, targets

    def _moves(self, rows: int, length: int) -> ThreadLayout:
        """Of vectors that cover `length` of K. Those of one thread lie along a row, so that they share an address."""
        across = min(self.span // length, max(self.threads // rows, _LINE_VECTORS))
        down = self.threads // across
        vectors = [(row, k) for row in range(0, rows, down) for k in range(0, self.span, across * length)]
        return layout([(across, down, 1)], [(1, across, length)], vectors)

    def _placed(
        self, dtype: DType, spec: AccessSpec, rows: int, cover: int, quad_bytes: int, moves: ThreadLayout
    ) -> Plane:
        """An odd number of a quad's reads to a row puts neighbouring rows in different banks."""
        unit = max(quad_bytes, VECTOR_BYTES)
        pitch = (ceil_div(self.span // cover * dtype.itemsize, unit) | 1) * unit
        matrix = layouts.shared(self.nbytes, pitch, spec, dtype)
        self.nbytes += rows * pitch
        has_spare_threads = moves.rows.low.count.value > rows
        return Plane(matrix._replace(rows=Const(rows)) if has_spare_threads else matrix, Const(cover), _ONE_RUN)


def _read_as(plane: Plane, vec: int) -> Plane:
    spec = plane.matrix.spec.value
    rows = None if spec.space == "shared" else plane.matrix.rows
    return plane._replace(matrix=plane.matrix._replace(spec=Tag(spec._replace(vec=vec)), rows=rows))


def _by_pieces(plane: Plane) -> Plane:
    """So that all the threads of a quad find the start of their piece."""
    step = PIECE // plane.cover.value * plane.matrix.step.value
    return Plane(plane.matrix._replace(step=Const(step)), Const(PIECE), plane.runs)
