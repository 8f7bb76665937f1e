"""The matrix products in the list of cases. Targets choose kernels by the rows: one, a few, up to 64, and more."""

from itertools import cycle, product

from nkern.ops.activation import EPILOGUES as ACTIVATIONS
from tests.support.checking import BF16, F16, F32, F64, A
from tests.support.layouts import (
    column_major,
    flipped,
    heads,
    key_heads,
    packed,
    pitched,
    ragged,
    same_columns,
    same_rows,
    shifted,
    stepped,
    transposed,
)
from tests.support.product_checking import INT8, NF4, Dequantize, Format, Linear, Matmul

FUSED = {"bias": A(), "residual": A()}

PLAIN = [Linear((3, 20, 200)), Matmul((2, 3, 200), (2, 200, 20))]

EPILOGUES = [Linear((3, 20, 200), activation=name, **FUSED) for name in ACTIVATIONS]

SHAPES = [
    *(Linear((rows, 131, 333)) for rows in (1, 2, 7, 9, 33, 64, 65, 259)),
    *(Linear((rows, 520, 320), BF16) for rows in (1, 8, 16, 64, 300)),
    *(Linear((rows, 72, 4096), BF16) for rows in (1, 5, 40, 130)),
    *(Linear(sizes) for sizes in [(1, 1, 1), (200, 1, 3), (1, 3001, 3), (2, 3, 70_001), (70_001, 3, 5)]),
    Linear((20, 200)),
    Linear((2, 3, 5, 20, 200)),
]

DTYPES = [
    Linear((1, 136, 512), F16, activation="silu", **FUSED),
    Linear((140, 264, 192), F16, activation="gelu_tanh", **FUSED),
    Linear((4, 136, 512), F32, weight=A(F16), out_dtype=BF16),
    Linear((70, 67, 130), F32, weight=A(BF16), bias=A(F16)),
    Linear((24, 136, 512), BF16, residual=A(F32), out_dtype=F32),
    Linear((24, 67, 130), F16, weight=A(F32), out=A(F32)),
    Linear((70, 72, 128), BF16, weight=A(F16), out=A(F32)),
    Linear((3, 67, 130), F64, activation="gelu", **FUSED),
    Matmul((70, 130), (130, 67), F64),
]

LAYOUTS = [
    Linear((2, 37, 75), F16, shifted, **FUSED),
    Linear((70, 37, 75), BF16, ragged, residual=A(), out="residual"),
    Linear((3, 37, 75), F32, flipped, bias=A()),
    Linear((20, 72, 128), BF16, pitched),
    Linear((2, 3, 37, 75), F32, stepped, residual=A(layout=same_rows)),
    Linear((70, 37, 75), F32, transposed),
    Linear((3, 20, 200), activation="relu", **FUSED, out="residual"),
    Linear((5, 72, 4096), BF16, residual=A(), out="residual"),
    Linear((70, 200, 200), out="x"),
]

BATCHES = [
    Matmul((3, 70, 33), (3, 33, 45)),
    Matmul((3, 1, 33), (33, 45)),
    Matmul((3, 5, 33), (1, 33, 45)),
    Matmul((5, 33), (4, 33, 45)),
    Matmul((2, 1, 5, 33), (3, 33, 45)),
    Matmul((2, 1, 4, 5, 33), (3, 1, 33, 45)),
    Matmul((70_001, 2, 3), (70_001, 3, 2)),
    Matmul((2, 3, 136, 64), (2, 3, 64, 136), BF16, a=A(layout=heads), b=A(layout=key_heads), out_dtype=F32),
    Matmul((2, 3, 137, 137), (2, 3, 137, 64), F16, b=A(layout=heads), out=A(layout=heads)),
    Matmul((1, 3, 1, 64), (1, 3, 64, 37), a=A(layout=heads), b=A(layout=key_heads)),
]

QUANTIZED = [
    *(Linear((rows, 136, 512), F16, weight=form) for form, rows in product((INT8, NF4), (1, 20, 140))),
    *(Linear((3, 67, 131), weight=form) for form in (INT8, NF4, Format(7), Format(1000))),
    *(Linear((70, 67, 131), weight=form) for form in (INT8, Format(7))),
    Linear((6, 72, 4096), BF16, weight=INT8, activation="squared_relu", **FUSED),
    Linear((6, 72, 4096), BF16, weight=Format(32), out_dtype=F32),
    Linear((3, 67, 131), F32, stepped, weight=INT8),
    *(Dequantize(form, (67, 131)) for form in (INT8, NF4, Format(7), Format(2**40))),
    Dequantize(INT8, (72, 128), BF16),
    Dequantize(NF4, (67, 131), F16, shifted),
    Dequantize(INT8, (67, 131), F32, transposed),
]

EMPTY = [
    *(Linear(sizes, activation="relu", **FUSED) for sizes in [(0, 20, 200), (3, 0, 200), (3, 20, 0), (2, 0, 20, 200)]),
    *(Linear(sizes, weight=form) for form in (INT8, NF4) for sizes in [(0, 20, 200), (3, 0, 200), (3, 20, 0)]),
    *(Matmul(*shapes) for shapes in [((0, 3, 4), (4, 5)), ((2, 3, 0), (2, 0, 5)), ((2, 3, 4), (2, 4, 0))]),
    *(Dequantize(form, shape) for form in (INT8, NF4) for shape in [(0, 8), (8, 0)]),
]

PRODUCTS = PLAIN + EPILOGUES + SHAPES + DTYPES + LAYOUTS + BATCHES + QUANTIZED + EMPTY

TINY = [
    Linear((1, 9, 128), F16, activation="silu", **FUSED),
    Linear((3, 9, 37), weight=INT8),
    Linear((2, 9, 75), BF16, weight=Format(7)),
    Linear((70, 9, 21), bias=A()),
    Linear((9, 32, 1088), BF16, weight=INT8),
    Linear((3, 40, 640), F16, weight=NF4),
    Linear((40, 9, 40), BF16, residual=A()),
    Matmul((2, 5, 11), (2, 11, 7)),
    Dequantize(NF4, (3, 75)),
    Dequantize(INT8, (544, 8)),
]
"""For the simulator."""

LARGE = [
    *(Linear((rows, 2560, 2560), BF16, weight=weight) for rows in (1, 8, 48) for weight in (A(), INT8, NF4)),
    *(Linear((700, 1300, 1024), BF16, weight=weight, activation="silu", **FUSED) for weight in (A(), INT8, NF4)),
    *(Linear((rows, 264, 14336), F16, out_dtype=F32) for rows in (1, 32, 200)),
    Linear((2500, 2304, 256), F16),
    # Seventeen whole tiles down make two bands of nine, which leaves a job over.
    *(Dequantize(form, (544, 256), BF16) for form in (INT8, NF4)),
    *(Linear((70, 544, 256), BF16, weight=form) for form in (INT8, NF4)),
    *(Linear((2176, 128, 64), dtype) for dtype in (F32, BF16)),
    Linear((2, 50257, 128), F16),
    Linear((515, 1030, 1028)),
    Matmul((3, 304, 320), (3, 320, 520), BF16),
    Matmul((3, 304, 320), (3, 320, 520), F16, column_major),
]
"""More tiles than a GPU runs at once, and deep sums. Only a real GPU gets them by default."""

_ROWS = (1, 2, 3, 4, 8, 9, 16, 17, 32, 63, 64, 65, 128, 300)
_KINDS = (1, 6, 40, 140)  # Rows, one for each kind of kernel.
_MATRICES = ((264, 512), (131, 333))
_NARROW = (F32, F16, BF16)
_VIEWS = (shifted, pitched, ragged, stepped, flipped, transposed)


def cross_product():
    for rows, matrix in product(_ROWS, _MATRICES):
        yield Linear((rows, *matrix), F64)
        yield from (Linear((rows, *matrix), dtype, weight=form) for dtype in _NARROW for form in (A(), INT8, NF4))
    activations = cycle(ACTIVATIONS)
    for rows, (dtype, other) in product(_KINDS, product(_NARROW, _NARROW)):
        sizes = rows, *_MATRICES[0]
        yield Linear(sizes, dtype, weight=A(other), out_dtype=F32)
        yield Linear(sizes, dtype, bias=A(other), residual=A(other), activation=next(activations), out="residual")
    for rows, dtype in product(_KINDS, (F32, BF16)):
        yield from (Linear((rows, *_MATRICES[0]), dtype, activation=name, **FUSED) for name in ACTIVATIONS)
        yield from (Linear((rows, *matrix), dtype, layout, **FUSED) for matrix in _MATRICES for layout in _VIEWS)
        yield from (Linear((rows, 72, 128), dtype, x=A(layout=layout)) for layout in (same_rows, same_columns))
        yield from (Linear((rows, 72, 128), dtype, weight=A(layout=layout)) for layout in (same_rows, same_columns))
        for matrix, size in product(((72, 576), (67, 131)), (1, 7, 16, 32, 96, 128, 1000)):
            yield Linear((rows, *matrix), dtype, weight=Format(size))
        yield from (Linear((rows, 72, 128), dtype, shifted, weight=form, **FUSED) for form in (INT8, NF4))
        for a, b in product((packed, column_major, heads), (packed, column_major, heads, key_heads)):
            yield Matmul((2, 3, rows, 64), (2, 3, 64, 136), dtype, a=A(layout=a), b=A(layout=b))
    for form, dtype, layout in product((INT8, NF4, Format(7)), _NARROW, (packed, ragged)):
        yield from (Dequantize(form, matrix, dtype, layout) for matrix in _MATRICES)


# On the CPU each has several blocks, and a ragged last tile along every axis.
BLOCKED = [
    Linear((1, 1100, 301)),
    Linear((15, 1100, 301)),
    Linear((271, 1100, 301)),
    Matmul((2, 1, 67), (2, 67, 4133)),
    Matmul((2, 3, 67), (2, 67, 4133)),
    Matmul((2, 5, 301), (2, 301, 1100)),
    Linear((1100, 3, 301), bias=A(), residual=A()),
]
