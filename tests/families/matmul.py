"""Matrix products. Targets choose kernels by the rows: one, a few, up to 64, and more."""

import math
from itertools import cycle, product

import ml_dtypes
import numpy as np

from nkern import reference
from nkern.ops.activation import EPILOGUES as ACTIVATIONS
from tests.support.checking import BF16, F16, F32, F64, A, magnitudes
from tests.support.layouts import (
    VIEWS,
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
from tests.support.matrices import GGML, INT8, NF4, Format, WithMatrix, offset_sizes

_SUM_ROUNDINGS = 8  # Of the sum of the terms' sizes. K would be the worst case; tensor cores truncate, which adds up.
_DEVIATIONS = 4  # Bounds on independent errors, added in squares: some nine standard deviations of rounding.
_STEEPEST = 1.13  # Of the activations but squared_relu, it is GELU.


class Linear(WithMatrix):
    """`sizes` is (*rows, N, K). `weight` may be a Format. There is no bias or residual unless one is given."""

    def __init__(self, sizes, dtype=F32, layout=packed, /, **arguments):
        self.sizes = sizes
        super().__init__("linear", (*sizes[:-2], sizes[-1]), sizes[-2:], dtype, layout, arguments)

    @property
    def size(self):
        return math.prod(self.sizes)

    def slack(self, inputs):
        arrays = self._assembled(inputs)
        slack = linear_slack(arrays["x"], arrays["weight"])
        if self.options.get("activation") == "squared_relu":
            sums = reference.linear(arrays["x"], arrays["weight"], arrays.get("bias"))
            return slack * (2 * np.abs(sums) + slack)
        return slack * (_STEEPEST if self.options.get("activation") else 1)

    def terms(self, inputs):
        sizes = magnitudes(inputs)
        return [1 + sizes.get("bias", 0) + sizes.get("residual", 0)]

    def _defaults(self):
        return {"x": A(), "weight": A()}

    def _extent(self):
        return "x".join(map(str, self.sizes))

    def _usual(self):
        weight = A(shape=self.matrix_shape, std=0.5 / math.sqrt(max(self.sizes[-1], 1)), mean=0)
        bias, residual = A(shape=self.sizes[-2:-1], std=1), A(shape=self.sizes[:-1], std=1)
        return {"x": A(shape=self.shape), "weight": weight, "bias": bias, "residual": residual}


class Matmul(WithMatrix):
    def __init__(self, a_shape, b_shape, dtype=F32, layout=packed, /, **arguments):
        super().__init__("matmul", a_shape, b_shape, dtype, layout, arguments)

    @property
    def size(self):
        batch = np.broadcast_shapes(self.shape[:-2], self.matrix_shape[:-2])
        return math.prod((*batch, self.shape[-2], *self.matrix_shape[-2:]))

    def slack(self, inputs):
        return _sum_slack(inputs["a"], inputs["b"])

    def _defaults(self):
        return {"a": A(), "b": A()}

    def _extent(self):
        return "@".join("x".join(map(str, shape)) for shape in (self.shape, self.matrix_shape))

    def _usual(self):
        return {"a": A(shape=self.shape), "b": A(shape=self.matrix_shape, mean=0)}


def _sum_slack(a, b):
    unit = float(np.finfo(np.float64 if a.dtype == np.float64 else F32).eps) / 2
    return _SUM_ROUNDINGS * unit * (np.abs(a.astype(np.float64)) @ np.abs(b.astype(np.float64)))


def linear_slack(x, weight):
    """What float32 sums may lose; and with 16-bit `x`, rounding each quantised weight to its dtype. On the host."""
    if not hasattr(weight, "codes"):
        return _sum_slack(x, weight.T)
    sizes = np.abs(reference.dequantize(weight))
    slack = _sum_slack(x, (sizes + 2 * offset_sizes(weight)).T)
    if x.dtype.itemsize == 2:
        info, x = ml_dtypes.finfo(x.dtype), np.abs(x.astype(np.float64))
        steps = np.maximum(sizes.T, float(info.tiny)) * float(info.eps) / 2
        slack += np.minimum(x @ steps, _DEVIATIONS * np.sqrt(np.square(x) @ np.square(steps)))
    return slack


FUSED = {"bias": A(), "residual": A()}

EVERY_OP = [Linear((3, 20, 200)), Matmul((2, 3, 200), (2, 200, 20))]

OPTIONS = [
    Linear((20, 200)),
    *(Linear((2, 3, 20, 200), activation=name, **FUSED) for name in ACTIVATIONS),
    Matmul((2, 3, 200), (200, 20)),
    Matmul((1, 3, 200), (2, 200, 20)),
]

SHAPES = [
    *(Linear((rows, 131, 333)) for rows in (1, 2, 7, 9, 33, 64, 65, 259)),
    *(Linear((rows, 520, 320), BF16) for rows in (1, 8, 16, 64, 300)),
    *(Linear((rows, 72, 4096), BF16) for rows in (1, 5, 40, 130)),
    *(Linear(sizes) for sizes in [(1, 1, 1), (200, 1, 3), (1, 3001, 3), (2, 3, 70_001), (70_001, 3, 5)]),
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
    Linear((1, 67, 768), F16, weight=GGML["q4_k"], activation="silu", **FUSED),
    Linear((70, 67, 96), BF16, shifted, weight=GGML["q5_0"]),
]

EMPTY = [
    *(Linear(sizes, activation="relu", **FUSED) for sizes in [(0, 20, 200), (3, 0, 200), (3, 20, 0), (2, 0, 20, 200)]),
    *(Linear(sizes, weight=form) for form in (INT8, NF4) for sizes in [(0, 20, 200), (3, 0, 200), (3, 20, 0)]),
    *(Matmul(*shapes) for shapes in [((0, 3, 4), (4, 5)), ((2, 3, 0), (2, 0, 5)), ((2, 3, 4), (2, 4, 0))]),
]

CASES = SHAPES + DTYPES + LAYOUTS + BATCHES + QUANTIZED + EMPTY

TINY = [
    Linear((1, 9, 128), F16, activation="silu", **FUSED),
    Linear((3, 9, 37), weight=INT8),
    Linear((2, 9, 75), BF16, weight=Format(7)),
    Linear((70, 9, 21), bias=A()),
    Linear((9, 32, 1088), BF16, weight=INT8),
    Linear((3, 40, 640), F16, weight=NF4),
    Linear((40, 9, 40), BF16, residual=A()),
    Matmul((2, 5, 11), (2, 11, 7)),
]

LARGE = [
    *(Linear((rows, 2560, 2560), BF16, weight=weight) for rows in (1, 8, 48) for weight in (A(), INT8, NF4)),
    *(Linear((700, 1300, 1024), BF16, weight=weight, activation="silu", **FUSED) for weight in (A(), INT8, NF4)),
    *(Linear((rows, 264, 14336), F16, out_dtype=F32) for rows in (1, 32, 200)),
    Linear((2500, 2304, 256), F16),
    Linear((2500, 2312, 256), BF16, activation="silu", **FUSED),
    Linear((100, 16904, 128), BF16, residual=A(), out="residual"),
    # Seventeen whole tiles down make two bands of nine, which leaves a job over.
    *(Linear((70, 544, 256), BF16, weight=form) for form in (INT8, NF4)),
    *(Linear((2176, 128, 64), dtype) for dtype in (F32, BF16)),
    Linear((2, 50257, 128), F16),
    Linear((515, 1030, 1028)),
    Matmul((3, 304, 320), (3, 320, 520), BF16),
    Matmul((3, 304, 320), (3, 320, 520), F16, column_major),
]
"""More tiles than a GPU runs at once, and deep sums."""

_ROWS = (1, 2, 3, 4, 8, 9, 16, 17, 32, 63, 64, 65, 128, 300)
_KINDS = (1, 6, 40, 140)  # Rows, one for each kind of kernel.
_MATRICES = ((264, 512), (131, 333))
_NARROW = (F32, F16, BF16)


def cross_product():
    for rows, matrix in product(_ROWS, _MATRICES):
        yield Linear((rows, *matrix), F64)
        yield from (Linear((rows, *matrix), dtype, weight=form) for dtype in _NARROW for form in (A(), INT8, NF4))
    for (rows, dtype), form in product(zip(_KINDS, (F16, F32, BF16, F16)), GGML.values()):
        yield Linear((rows, 67, 3 * form.grain), dtype, weight=form)
    activations = cycle(ACTIVATIONS)
    for rows, (dtype, other) in product(_KINDS, product(_NARROW, _NARROW)):
        sizes = rows, *_MATRICES[0]
        yield Linear(sizes, dtype, weight=A(other), out_dtype=F32)
        yield Linear(sizes, dtype, bias=A(other), residual=A(other), activation=next(activations), out="residual")
    for rows, dtype in product(_KINDS, (F32, BF16)):
        yield from (Linear((rows, *_MATRICES[0]), dtype, activation=name, **FUSED) for name in ACTIVATIONS)
        yield from (Linear((rows, *matrix), dtype, layout, **FUSED) for matrix in _MATRICES for layout in VIEWS)
        yield from (Linear((rows, 72, 128), dtype, x=A(layout=layout)) for layout in (same_rows, same_columns))
        yield from (Linear((rows, 72, 128), dtype, weight=A(layout=layout)) for layout in (same_rows, same_columns))
        for matrix, size in product(((72, 576), (67, 131)), (1, 7, 16, 32, 96, 128, 1000)):
            yield Linear((rows, *matrix), dtype, weight=Format(size))
        yield from (Linear((rows, 72, 128), dtype, shifted, weight=form, **FUSED) for form in (INT8, NF4))
        for a, b in product((packed, column_major, heads), (packed, column_major, heads, key_heads)):
            yield Matmul((2, 3, rows, 64), (2, 3, 64, 136), dtype, a=A(layout=a), b=A(layout=b))


# On the CPU each has several blocks, and a ragged last tile along every axis.
BLOCKED = [
    Linear((1, 1100, 301)),
    Linear((15, 1100, 301)),
    Linear((271, 1100, 301)),
    Matmul((2, 1, 67), (2, 67, 4133)),
    Matmul((2, 3, 67), (2, 67, 4133)),
    Matmul((2, 5, 301), (2, 301, 1100)),
    Matmul((271, 301), (301, 1100), F32, column_major),
    Linear((271, 1100, 601), BF16),
    Matmul((2, 5, 601), (2, 601, 1100), BF16),
    Linear((1100, 3, 301), bias=A(), residual=A()),
]
