"""Matrices, weights, sequences and scratch, as kernels take them. Maps and row kernels have views.py."""

from nkern.core import strides, symbolic
from nkern.core.dtypes import DType, arithmetic
from nkern.cpu.params import host
from nkern.cpu.params.matmul import Coding, Stored
from nkern.cpu.params.rows import AccessSpec, Line
from nkern.cpu.params.scan import Batch
from nkern.ir.formats import SUPER_BLOCK, Weight
from nkern.ir.operand import Access, Operand
from nkern.ir.scan import VarlenBatch
from nkern.jit.arguments import Address, Const, Function, Tag


def matrices(
    operand: Operand, lanes: int, access: Access | None = None, real: DType | None = None, padded: bool = False
) -> Line:
    """An operand of (batches, heads, rows, columns), or of the last of those axes.

    With "broadcast" access, a load gives the one element at its column. It is widened to `real`, if that is given.
    """
    missing = 4 - len(operand.shape)
    shape, steps = (1,) * missing + operand.shape, (0,) * missing + operand.strides
    adjacent = shape[3] == 1 or operand.access == "contiguous"
    # A stride of 0 counts as any other, so that the lanes past a row's end are 0.
    access = access or ("contiguous" if adjacent else "strided")
    step = Const(operand.dtype.itemsize) if adjacent else steps[3]
    spec = AccessSpec(
        operand.dtype.name, access, lanes, arithmetic(operand.dtype if real is None else real).name, padded
    )
    return _line(operand, strides.jumps(shape[:2], steps[:2]), steps[2], step, spec)


def in_words(line: Line) -> Line:
    """A Line of bfloat16, whose loads are to give two numbers to a lane."""
    return line._replace(spec=Tag(line.spec.value._replace(lanes=2 * line.spec.value.lanes, words=True)))


def scratch(operand: Operand, lanes: int, access: Access = "contiguous") -> Line:
    """Scratch of (chunks, rows, columns). With its pitch compiled in, a tile's rows are at constant offsets."""
    jump, pitch, step = operand.strides
    spec = AccessSpec(operand.dtype.name, access, lanes, arithmetic(operand.dtype).name, padded=True)
    return _line(operand, (jump, Const(0)), Const(pitch), Const(step), spec)


def stored(weight: Weight, lanes: int) -> Stored:
    """For a decoder that gives Vectors of so many lanes."""
    if weight.format.has_blocks:
        return _in_blocks(weight, lanes)
    lines = tuple(
        matrices(operand.unsqueezed(), lanes, "broadcast") if part.per == "row" else matrices(operand, lanes)
        for part, operand in weight.parts.items()
    )
    return Stored(lines, Const(weight.bits), unrolled(1), Function(f"kernels.dequant.{weight.format.name}"))


def _in_blocks(weight: Weight, lanes: int) -> Stored:
    form, planes, block_size = weight.format, weight.planes, symbolic.concrete(weight.block_size)
    phases = 32 // weight.bits
    if block_size < phases or block_size.bit_count() > 1:  # A lane's codes might lie in two blocks.
        phases = 1
    run = phases * lanes

    shares = (
        (planes.codes, form.codes_per_byte, lanes),
        (planes.scales, block_size, lanes),
        (planes.high, 8 // max(form.high_bits, 1), lanes),
        (planes.offsets, block_size, lanes),
        (planes.super_scales, SUPER_BLOCK, run // block_size),
        (planes.super_offsets, SUPER_BLOCK, run // block_size),
    )
    lines = tuple(operand and plane(operand, cover, run, beside) for operand, cover, beside in shares)
    coding = Tag(Coding(weight.bits, form.high_bits, form.zero, form.levels, lanes, phases))
    decoder = Function("kernels.dequant.blocks")
    return Stored(lines, Const(weight.bits), unrolled(phases), decoder, coding, Const(form.scale_zero))


def plane(operand: Operand, cover: int, run: int, lanes: int) -> Line:
    """It has an element for each `cover` weights. A load gives those of `run` weights; if that is one, in `lanes`."""
    if cover.bit_count() > 1:
        return matrices(operand, lanes, "repeated")._replace(repeat=cover)
    line = matrices(operand, lanes, "broadcast") if cover >= run else matrices(operand, run // cover)
    return line._replace(shift=Const(cover.bit_length() - 1))


def unrolled(count: int) -> tuple[Const, ...]:
    """0, 1, 2 and so on, for `static_map` to go over."""
    return tuple(map(Const, range(count)))


def _line(operand: Operand, jumps: object, pitch: int | Const, step: int | Const, spec: AccessSpec) -> Line:
    return Line(Address.of(operand), jumps, step, Const(1), Const(0), pitch, Const(0), Tag(spec))


def register_lanes(real: DType) -> int:
    return max(host.REGISTER_BYTES, 32) // real.itemsize  # Eight 4-bit codes make a word, the least that is decoded.


def vector_lanes(real: DType) -> int:
    return host.VECTOR_BYTES // real.itemsize


def batch_of(varlen: VarlenBatch) -> Batch:
    table, marks = (operand and Address.of(operand) for operand in (varlen.table, varlen.marks))
    return Batch(varlen.count, varlen.length, table, marks)
