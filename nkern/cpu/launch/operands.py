"""A matmul's matrices, weights and scratch, as its kernels take them."""

from nkern.core import strides
from nkern.core.dtypes import DType, arithmetic
from nkern.cpu.params import host
from nkern.cpu.params.matmul import Stored
from nkern.cpu.params.rows import AccessSpec, Line
from nkern.cpu.params.scan import Batch
from nkern.ir.formats import Part, Weight
from nkern.ir.operand import Access, Operand
from nkern.ir.scan import VarlenBatch
from nkern.jit.arguments import Address, Const, Function, Tag


def matrices(operand: Operand, lanes: int, access: Access | None = None, real: DType | None = None) -> Line:
    """An operand of (batches, heads, rows, columns), or of the last of those axes.

    With "broadcast" access, a load gives the one element at its column. It is widened to `real`, if that is given.
    """
    missing = 4 - len(operand.shape)
    shape, steps = (1,) * missing + operand.shape, (0,) * missing + operand.strides
    adjacent = shape[3] == 1 or operand.access == "contiguous"
    # A stride of 0 counts as any other, so that the lanes past a row's end are 0.
    access = access or ("contiguous" if adjacent else "strided")
    step = Const(operand.dtype.itemsize) if adjacent else steps[3]
    spec = AccessSpec(operand.dtype.name, access, lanes, arithmetic(operand.dtype if real is None else real).name)
    return _line(operand, strides.jumps(shape[:2], steps[:2]), steps[2], step, spec)


def scratch(operand: Operand, lanes: int, access: Access = "contiguous") -> Line:
    """Scratch of (chunks, rows, columns). With its pitch compiled in, a tile's rows are at constant offsets."""
    jump, pitch, step = operand.strides
    spec = AccessSpec(operand.dtype.name, access, lanes, arithmetic(operand.dtype).name, padded=True)
    return _line(operand, (jump, Const(0)), Const(pitch), Const(step), spec)


def stored(weight: Weight, lanes: int) -> Stored:
    def line(part: Part, operand: Operand) -> Line:
        if part.per == "row":
            return matrices(operand.unsqueezed(), lanes, "broadcast")
        if part.per == "block":
            return _block_scales(operand, weight.block_size, lanes)
        return matrices(operand, lanes // weight.format.cover(part, weight.block_size))

    lines = tuple(line(*pair) for pair in weight.parts.items())
    return Stored(lines, Function(f"kernels.dequant.{weight.format.name}"), Const(weight.bits))


def _block_scales(scales: Operand, block_size: int, lanes: int) -> Line:
    """Where a Vector lies within one block, a shift by `shift` finds its scale. Otherwise it takes a division."""
    if block_size >= lanes and block_size.bit_count() == 1:
        return matrices(scales, lanes, "broadcast")._replace(shift=block_size.bit_length() - 1)
    return matrices(scales, lanes, "repeated")._replace(repeat=block_size)


def _line(operand: Operand, jumps: object, pitch: int | Const, step: int | Const, spec: AccessSpec) -> Line:
    return Line(Address.of(operand), jumps, step, Const(1), Const(0), pitch, Const(0), Tag(spec))


def register_lanes(real: DType) -> int:
    return max(host.REGISTER_BYTES, 32) // real.itemsize  # Eight 4-bit codes make a word, the least that is decoded.


def vector_lanes(real: DType) -> int:
    return host.VECTOR_BYTES // real.itemsize


def batch_of(varlen: VarlenBatch) -> Batch:
    table, marks = (operand and Address.of(operand) for operand in (varlen.table, varlen.marks))
    return Batch(varlen.count, varlen.length, table, marks)
