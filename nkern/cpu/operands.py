"""A product's matrices, weights and scratch, as its kernels take them."""

from nkern import strides
from nkern.cpu.records import Form, Line, Stored
from nkern.dtypes import DType, arithmetic
from nkern.jit.arguments import Address, Fixed, Function, Tag
from nkern.products import Weight
from nkern.tasks import Access, Operand


def matrices(operand: Operand, lanes: int, access: Access | None = None) -> Line:
    """An operand of (batches, heads, rows, columns), or of the last of those axes.

    With "broadcast" access, a load gives the one element at its column.
    """
    missing = 4 - len(operand.shape)
    shape, steps = (1,) * missing + operand.shape, (0,) * missing + operand.strides
    adjacent = shape[3] == 1 or operand.access == "contiguous"
    # A stride of 0 counts as any other, so that the lanes past a row's end are 0.
    access = access or ("contiguous" if adjacent else "strided")
    step = Fixed(operand.dtype.itemsize) if adjacent else steps[3]
    return _line(operand, strides.jumps(shape[:2], steps[:2]), steps[2], step, _form(operand.dtype, access, lanes))


def scratch(operand: Operand, lanes: int, access: Access = "contiguous") -> Line:
    """Scratch of (chunks, rows, columns). With its pitch compiled in, a tile's rows are at constant offsets."""
    jump, pitch, step = operand.strides
    form = _form(operand.dtype, access, lanes)._replace(padded=True)
    return _line(operand, (jump, Fixed(0)), Fixed(pitch), Fixed(step), form)


def stored(weight: Weight, lanes: int) -> Stored:
    parts = weight.parts
    if weight.format == "dense":
        lines, bits = [matrices(parts["values"], lanes)], 8 * parts["values"].dtype.itemsize
    elif weight.format == "int8":
        lines, bits = [matrices(parts[name], lanes) for name in ("codes", "mx", "rx")], 8
        lines += [matrices(parts[name].unsqueezed(), lanes, "broadcast") for name in ("my", "ry")]
    else:
        lines, bits = [matrices(parts["codes"], lanes // 2), _nf4_scales(parts["absmax"], weight.block_size, lanes)], 4
    return Stored(tuple(lines), Function(f"decoders.{weight.format}"), Fixed(bits))


def _nf4_scales(absmax: Operand, block_size: int, lanes: int) -> Line:
    """Where a Vector lies within one block, a shift by `depth` finds its scale. Otherwise it takes a division."""
    if block_size >= lanes and block_size.bit_count() == 1:
        return matrices(absmax, lanes, "broadcast")._replace(depth=block_size.bit_length() - 1)
    return matrices(absmax, lanes, "repeated")._replace(repeat=block_size)


def _form(dtype: DType, access: Access, lanes: int) -> Form:
    return Form(dtype.name, access, lanes, arithmetic(dtype).name)


def _line(operand: Operand, jumps: object, pitch: int | Fixed, step: int | Fixed, form: Form) -> Line:
    return Line(Address.of(operand), jumps, step, Fixed(1), Fixed(0), pitch, Fixed(0), Tag(form))
