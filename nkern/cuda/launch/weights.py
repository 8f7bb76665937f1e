"""A weight as its decoder takes it."""

from nkern.core.dtypes import FLOAT32
from nkern.cuda.launch import layouts
from nkern.cuda.params.hardware import AMPERE
from nkern.cuda.params.quantized import BIASES, CodeSpec, Coding, Plane, Weights
from nkern.cuda.params.views import AccessSpec
from nkern.ir.formats import SUPER_BLOCK, Weight
from nkern.ir.operand import Operand
from nkern.jit.arguments import Const, Function, Real, Tag

_NO_FACTORS = (None,) * 4


def in_place(weight: Weight, spec: AccessSpec, real: AccessSpec, tile: layouts.Tile) -> Weights:
    """A dense weight is loaded in `spec`, and the others are decoded to `real` numbers."""
    if weight.values:
        values = plane_of(weight.values, spec, tile, 1)
        return Weights((values,), _NO_FACTORS, (), Function("kernels.dequant.dense"), None)
    (rows, span), form, number = tile, weight.format, real._replace(vec=1)
    masks = rows, int(span > 0 and weight.shape[1] % span == 0)
    planes = tuple(x and plane_of(x, real, masks, cover) for x, cover in planes_of(weight))
    factors = tuple(x and plane_of(x, ahead(number), masks, cover) for x, cover in _factors(weight))
    by_row = tuple(layouts.matrix(part.unsqueezed(), number, (rows, 1)) for part in weight.per("row"))
    bias, code_spec = BIASES[weight.bits], CodeSpec(weight.bits, form.high_bits, form.zero, form.levels)
    origin = 0 if form.levels else int(bias) + form.zero
    coding = Coding(Tag(code_spec), Real(bias, FLOAT32), Const(origin), Const(form.scale_zero), Const(True))
    decoder = Function(f"kernels.dequant.{'blocks' if form.has_blocks else form.name}")
    return Weights(planes, factors, by_row, decoder, coding)


def planes_of(weight: Weight) -> list[tuple[Operand | None, int]]:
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


def plane_of(operand: Operand, spec: AccessSpec, tile: layouts.Tile, cover: int) -> Plane:
    return Plane(layouts.matrix(operand, spec, tile), Const(cover), Tag((0,)))


def ahead(spec: AccessSpec) -> AccessSpec:
    return spec._replace(space="ahead") if spec.capability >= AMPERE else spec
