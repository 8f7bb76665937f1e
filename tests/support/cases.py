"""The one list of cases that every target runs. Nearly every line costs a compilation, so each earns its place."""

from itertools import product

import nkern as nk
from nkern.ir.schema import OPS
from tests.support import product_cases, rope_cases
from tests.support.checking import BF16, F16, F32, F64, A, Case
from tests.support.layouts import (
    channels_last,
    flipped,
    packed,
    pitched,
    ragged,
    same_columns,
    same_rows,
    shifted,
    stepped,
    transposed,
)


def with_gradients(*ops):
    return tuple(name for op in ops for name in (op, f"{op}_bwd"))


PUBLIC_OPS = [name for name in nk.__all__ if any(op.name == name for op in OPS.values())]
ACTIVATIONS = with_gradients("relu", "sigmoid", "tanh", "silu", "squared_relu", "gelu", "leaky_relu", "elu")
GATES = with_gradients("silu_mul", "gelu_mul", "relu_mul", "sigmoid_mul")
MAPS = (*ACTIVATIONS, *GATES, "add", "mul", "copy")
NORMS = with_gradients("rms_norm", "layer_norm", "fused_add_rms_norm", "fused_add_layer_norm")
ROWS = (*NORMS, "rms_norm_residual", "softmax", "softmax_bwd")

EVERY_OP = [
    *(Case(op, (3, 200)) for op in MAPS + ROWS),
    *(Case(op, (3, 200), approximate="tanh") for op in with_gradients("gelu", "gelu_mul")),
    *(Case(op, (2, 6, 4, 5), num_groups=3) for op in with_gradients("group_norm")),
    Case("blend", (3, 200), alpha=0.75, beta=-1.5),
    Case("take", (11, 200), indices=A("int64", (2, 3))),
    Case("sum", (3, 200), axis=1),
    *product_cases.PLAIN,
]

OPTIONS = [
    Case("leaky_relu", (3, 200), negative_slope=2.5),
    Case("leaky_relu_bwd", (3, 200), negative_slope=-0.5),
    Case("elu", (3, 200), alpha=0.3),
    Case("elu_bwd", (3, 200), alpha=1.7),
    Case("add", (3, 200), b=1.25),
    Case("mul", (3, 200), F16, b=-3),
    Case("rms_norm", (3, 200), eps=0.5, weight_offset=1.0),
    Case("rms_norm", (3, 200), weight=None),
    Case("rms_norm_bwd", (3, 200), eps=0.5, weight_offset=1.0),
    Case("rms_norm_bwd", (3, 200), weight=None),
    Case("rms_norm_residual", (3, 200), eps=0.5, weight_offset=1.0),
    Case("fused_add_rms_norm", (3, 200), eps=0.5, weight_offset=1.0),
    Case("fused_add_rms_norm_bwd", (3, 200), grad_pre_norm=A(), eps=0.5, weight_offset=1.0),
    Case("layer_norm", (3, 200), weight=None, bias=None, eps=0.5),
    Case("layer_norm_bwd", (3, 200), weight=None, eps=0.5),
    Case("fused_add_layer_norm_bwd", (3, 200), bias=None, grad_pre_norm=A()),
    Case("softmax", (3, 200), scale=-0.4),
    Case("softmax", (2, 3, 4, 200), scale=0.125, mask=A(shape=(2, 1, 4, 200))),
    Case("softmax", (5, 37, 3), axis=1),
    Case("softmax", (9, 121, 70), axis=1, mask=A(shape=(121, 1))),
    Case("softmax_bwd", (37, 2, 3), axis=-3, scale=0.3),
    Case("softmax_bwd", (2, 21, 37), BF16, axis=1),
    Case("softmax", (2, 1100, 17), F16, axis=1),
    Case("softmax_bwd", (8000, 19), axis=0),
    Case("softmax", (600, 9), F64, axis=0),
]

DTYPES = [
    Case("gelu", (5, 256), F16),
    Case("silu", (5, 256), BF16),
    Case("tanh_bwd", (5, 256), BF16, grad=A(F32)),
    Case("sigmoid", (5, 256), F32, out=A(F16)),
    Case("silu_mul", (5, 256), BF16),
    Case("gelu_mul_bwd", (5, 256), F16, out=(A(F32), A(BF16))),
    Case("blend", (5, 256), BF16, alpha=0.3, beta=0.7),
    Case("copy", (5, 256), F32, dtype=BF16),
    Case("copy", (5, 256), BF16, dtype=F16),
    Case("take", (11, 256), F16, indices=A("int32", (7,)), out=A(F32)),
    Case("rms_norm", (5, 1024), BF16),
    Case("rms_norm", (5, 256), F32, weight=A(F16), out_dtype=BF16),
    Case("rms_norm_bwd", (70, 256), BF16, weight=A(F32)),
    Case("rms_norm_residual", (5, 256), F16),
    Case("fused_add_rms_norm", (5, 256), BF16, residual=A(F32)),
    Case("fused_add_layer_norm", (5, 256), F32, residual=A(BF16), out_dtype=BF16),
    Case("fused_add_layer_norm_bwd", (5, 256), F16, grad=A(BF16), grad_pre_norm=A(F32), bias=A(F32)),
    Case("layer_norm", (5, 768), F16),
    Case("softmax", (5, 256), BF16, mask=A(F32, (256,))),
    Case("softmax_bwd", (5, 256), F16, grad=A(F32)),
    *(Case(op, (3, 200), F64) for op in ("gelu", "gelu_bwd", "tanh", "elu", "silu_mul_bwd")),
    *(Case(op, (3, 200), F64) for op in ("fused_add_rms_norm", "layer_norm_bwd", "softmax")),
]

SHAPES = [
    Case("silu", ()),
    Case("silu", (1,)),
    Case("silu", (2, 3, 1, 5, 7)),
    Case("silu_mul", (1_000_003,), BF16),
    Case("add", (4, 1, 7), b=A(shape=(5, 1))),
    Case("mul", (200,), b=A(shape=(3, 200))),
    Case("add", (3, 200), F16, b=A(shape=())),
    Case("take", (5, 1), BF16, indices=A("uint8", (9,))),
    Case("take", (70_000, 3), indices=A("int64", (100_000,))),
    Case("rms_norm", (7, 1), eps=0.5),
    Case("rms_norm", (200,)),
    Case("rms_norm", (9, 64), BF16),
    Case("rms_norm_bwd", (7, 3), F16),
    Case("rms_norm_bwd", (3001, 200)),
    Case("rms_norm_bwd", (3, 5120), BF16),
    Case("rms_norm_bwd", (45, 1536), F16),
    Case("fused_add_layer_norm_bwd", (45, 768), grad_pre_norm=A()),
    Case("layer_norm", (2, 3, 5, 3), BF16),
    Case("layer_norm", (5, 1001), F16),
    *(Case("layer_norm_bwd", (rows, 1001), BF16) for rows in (9, 19)),
    Case("layer_norm_bwd", (67, 4096)),
    *(Case("layer_norm_bwd", (rows, 24), BF16, bias=A(F32, layout=shifted)) for rows in (13, 3003)),
    Case("softmax", (7, 1)),
    Case("softmax", (5, 1001), BF16),
    Case("softmax", (3, 4096)),
    Case("softmax_bwd", (7, 3), BF16),
    Case("group_norm", (5, 192), BF16, num_groups=3),
    Case("group_norm", (2, 4, 7), F16, num_groups=4),
    Case("group_norm", (2, 6, 4, 5), num_groups=1, weight=None, bias=None),
    Case("group_norm_bwd", (53, 192), BF16, num_groups=3),
    Case("group_norm_bwd", (50, 4, 7), F16, num_groups=2, weight=None),
    Case("group_norm_bwd", (130, 4, 7), F16, num_groups=2, weight=None),
]

EXTREME_SHAPES = [
    *(Case(op, (1_000_000, 8)) for op in ("rms_norm", "layer_norm_bwd", "softmax")),
    *(Case(op, (1, 2**20)) for op in ("rms_norm", "layer_norm_bwd", "softmax")),
    Case("fused_add_layer_norm", (2, 2**20 + 1), BF16, out=("x", "residual")),
    Case("group_norm_bwd", (2, 4, 400, 400), num_groups=2),
    Case("group_norm_bwd", (35, 16, 16, 32), BF16, num_groups=8),
    Case("rms_norm", (3, 32768), BF16),
    Case("layer_norm", (3, 32768)),
    Case("softmax", (2, 200_000)),
    Case("rms_norm_bwd", (19, 32768), BF16),
    Case("layer_norm_bwd", (67, 14336), BF16),
    Case("fused_add_rms_norm_bwd", (35, 50257), F16, grad_pre_norm=A()),
    Case("layer_norm_bwd", (3, 9001), BF16),
    Case("softmax", (3, 50257), F16),
    Case("softmax", (2, 262144), BF16),
    Case("softmax_bwd", (2, 262144), BF16),
    Case("softmax_bwd", (3, 50257)),
    Case("softmax", (3, 131072), BF16, mask=A()),
    Case("rms_norm_bwd", (3, 131072)),
]

LAYOUTS = [
    Case("relu", (3, 201), F16, shifted),
    Case("silu_mul", (5, 256), BF16, pitched, out=A(layout=packed)),
    Case("silu_mul_bwd", (5, 37), F16, pitched),
    Case("gelu", (5, 37), F32, flipped, out=A(layout=transposed)),
    Case("silu", (3, 300, 101), F32, transposed, out=A(layout=packed)),
    Case("mul", (2, 3, 2, 3, 2, 3), BF16, stepped),
    Case("silu_bwd", (5, 37), grad=A(layout=same_columns)),
    Case("copy", (37, 65), F16, transposed, out=A(layout=ragged)),
    Case("copy", (3, 5, 7), F32, stepped, dtype=BF16),
    Case("take", (11, 37), F16, transposed, indices=A("int32", (2, 3), stepped), out=A(layout=ragged)),
    Case("rms_norm", (5, 1024), BF16, pitched),
    Case("rms_norm", (5, 256), F16, shifted, weight=A(layout=shifted)),
    Case("rms_norm", (5, 37), F32, transposed, weight=A(layout=flipped)),
    Case("layer_norm", (21, 1100), F32, transposed, out="x"),
    Case("layer_norm_bwd", (21, 1100), F16, transposed, weight=None, bias=None, out="grad"),
    Case("rms_norm_bwd", (5, 37), BF16, flipped, out=(A(), A(layout=stepped))),
    Case("fused_add_rms_norm", (5, 256), F16, ragged),
    Case("layer_norm", (2, 3, 2, 3, 9), F16, stepped),
    Case("layer_norm_bwd", (5, 256), F32, ragged, grad=A(layout=same_rows), weight=A(layout=same_columns)),
    Case("softmax", (5, 37), F16, transposed),
    Case("softmax_bwd", (5, 256), BF16, shifted),
    Case("group_norm", (2, 6, 4, 5), F32, channels_last, num_groups=3),
    Case("group_norm_bwd", (2, 6, 4, 5), F32, channels_last, num_groups=3),
]

IN_PLACE = [
    Case("silu", (3, 200), out="x"),
    Case("relu", (3, 201), F16, shifted, out="x"),
    Case("gelu_bwd", (3, 200), out="grad"),
    Case("silu_mul_bwd", (5, 37), F16, pitched, out=("b", "a")),
    Case("add", (3, 200), out="b"),
    Case("rms_norm", (5, 1024), BF16, out="x"),
    Case("fused_add_rms_norm", (3, 200), out=("residual", "x")),
    Case("fused_add_rms_norm_bwd", (3, 200), grad_pre_norm=A(), out=("grad_pre_norm", "weight")),
    Case("layer_norm", (5, 1001), F16, out="x"),
    Case("layer_norm_bwd", (3, 200), out=("x", "bias", "weight")),
    Case("group_norm_bwd", (2, 6, 4, 5), num_groups=3, out="grad"),
    Case("softmax", (3, 50257), F16, out="x"),
    Case("softmax_bwd", (3, 200), out="y"),
    Case("softmax_bwd", (37, 2, 3), axis=0, out="grad"),
]

# Inputs of unit size hide a wrong power of 1/rms, and those of mean 0 a variance taken about the origin.
MAGNITUDES = [
    *(
        case
        for spread in (A(std=0.01, mean=0), A(std=3, mean=0), A(std=100, mean=0))
        for case in (
            Case("rms_norm_bwd", (3, 200), x=spread),
            Case("layer_norm_bwd", (3, 200), x=spread),
            Case("fused_add_rms_norm_bwd", (3, 200), pre_norm=spread),
            Case("fused_add_layer_norm_bwd", (3, 200), pre_norm=spread),
            Case("group_norm_bwd", (2, 6, 4, 5), num_groups=3, x=spread),
        )
    ),
    *(Case(op, (3, 200), x=A(mean=40_000)) for op in with_gradients("layer_norm")),
    *(Case("group_norm_bwd", (images, 6, 4, 5), num_groups=3, x=A(mean=40_000)) for images in (2, 87)),
    Case("layer_norm", (5, 768), F16, x=A(std=5000)),
    Case("softmax", (3, 200), x=A(mean=-1e6, std=8)),
    *(Case(op, (3, 200), x=A(std=1e-4, mean=0)) for op in ("tanh", "elu", "silu", "gelu")),
]

SUMS = [
    Case("sum", ()),
    Case("sum", (3, 5, 200)),
    Case("sum", (3, 5, 200), axis=(0, 2), keepdims=True),
    Case("sum", (3, 5, 200), axis=()),
    Case("sum", (3001, 256), BF16, axis=0, out_dtype=F32),
    Case("sum", (4, 70, 200), axis=-2),
    Case("sum", (5, 7, 37), F16, transposed, axis=-1, out=A(layout=ragged)),
    Case("sum", (2, 2**20 + 1), BF16, axis=1),
]

EMPTY = [
    *(Case(op, (0, 200)) for op in ("silu", "silu_mul_bwd", "add", "copy", *ROWS)),
    *(Case(op, (3, 0)) for op in ("silu", "rms_norm", "layer_norm_bwd", "softmax")),
    *(Case(op, shape, num_groups=3) for op in with_gradients("group_norm") for shape in [(0, 6, 20), (2, 6, 0)]),
    Case("group_norm_bwd", (2, 0, 5), num_groups=3),
    *(Case("sum", (3, 0, 200), axis=axis) for axis in (None, 1, 2)),
    Case("take", (0, 200), indices=A("int64", (0,))),
]

CASES = EVERY_OP + OPTIONS + DTYPES + SHAPES + EXTREME_SHAPES + LAYOUTS + IN_PLACE + MAGNITUDES + SUMS + EMPTY
CASES += rope_cases.CASES

_FLOATS = (F32, F16, BF16, F64)
_WIDTHS = (3, 8, 31, 64, 128, 500, 1001, 1024, 2048, 3072, 4096, 8192, 14336, 16385, 32768, 50257, 131072, 2**20)
_VIEWS = (shifted, pitched, ragged, stepped, flipped, transposed)
_ROW_KERNELS = ("fused_add_rms_norm", "rms_norm_bwd", "layer_norm", "layer_norm_bwd", "softmax", "softmax_bwd")
_IMAGES = ((70, 256), (3, 8, 33), (2, 32, 16, 16), (2, 8, 150, 150))


def _rows_of(width):
    return min(2**20 // width + 1, 301), width


def cross_product():
    for dtype in _FLOATS:
        yield from (Case(op, (7, 1001), dtype, layout) for op, layout in product(MAPS, (packed, ragged)))
        yield from (Case(op, (7, 1001), dtype, approximate="tanh") for op in with_gradients("gelu", "gelu_mul"))
        yield from (Case(op, _rows_of(width), dtype) for op, width in product(ROWS, _WIDTHS))
        for op, shape in product(with_gradients("group_norm"), _IMAGES):
            yield from (Case(op, shape, dtype, layout, num_groups=4) for layout in (packed, channels_last))
        for layout, width in product(_VIEWS, (37, 1024)):
            yield from (Case(op, (3, 5, width), dtype, layout) for op in ("silu", "silu_mul_bwd", "copy"))
            yield Case("take", (11, width), dtype, layout, indices=A("int64", (3, 5)))
    for op, dtype in product(_ROW_KERNELS, (F32, BF16)):
        yield from (Case(op, _rows_of(width), dtype, layout) for layout, width in product(_VIEWS, (37, 4096, 50257)))
        yield Case(op, (1_000_000, 8), dtype)
        yield from (Case(op, _rows_of(width), dtype, out="grad" if "bwd" in op else "x") for width in _WIDTHS[::3])


def cases_for(target, thorough=False):
    """The cases that `target` runs. The simulator takes a second a launch, so it gets only small ones."""
    if target == "simulator":
        small = [case for case in CASES if case.size <= 20_000 and case not in product_cases.PLAIN + SUMS]
        return small[:: 1 if thorough else 3] + product_cases.TINY
    cases = CASES + product_cases.PRODUCTS
    if thorough or target == "cuda":
        cases += product_cases.LARGE
    if thorough:
        cases += [*cross_product(), *product_cases.cross_product()]
    return list({case.name: case for case in cases if case.dtype != F64 or target != "webgpu"}.values())
