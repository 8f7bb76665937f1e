"""The quantisers, and `dequantize`."""

from itertools import product

import numpy as np

from nkern import reference
from tests.support.checking import BF16, F16, F32, F64, Case, assert_close
from tests.support.layouts import packed, ragged, shifted, stepped, transposed
from tests.support.matrices import GGML, INT8, NF4, Format, WithMatrix, offset_sizes

_TIE = 2e-6  # Of a code's whole range: how near a border float32 may fall on its other side.


class Quantize(Case):
    """Its results are the matrix's parts. A code may differ from the reference's only at a tie."""

    spreads_nan = False

    def __init__(self, form, shape, dtype=F32, layout=packed, /):
        self.format, options = form, {"block_size": form.block_size} if form.block_size else {}
        super().__init__("quantize_nf4" if options else "quantize_int8", shape, dtype, layout, **options)

    def run(self, arrays, out=None):
        (matrix,) = super().run(arrays)
        assert (matrix.shape, matrix.device) == (self.shape, arrays["weight"].device)
        assert matrix.nbytes == sum(part.size * part.dtype.itemsize for part in matrix._arrays)
        return matrix._arrays

    def result_dtypes(self, inputs):
        return [part.dtype for part in self.format.parts(*self.shape).values()]

    def assert_results(self, results, expected, inputs):
        follows = _assert_nf4_follows if self.format.block_size else _assert_int8_follows
        follows(self.format.matrix(results, self.shape), *expected, inputs["weight"].astype(F64))


class Dequantize(WithMatrix):
    _matrix_name = "matrix"

    def __init__(self, matrix, shape, dtype=F32, layout=packed, /, **arguments):
        super().__init__("dequantize", shape, shape, dtype, layout, {"matrix": matrix, "dtype": dtype} | arguments)

    def terms(self, inputs):
        return [offset_sizes(self._assembled(inputs)["matrix"])]


def _assert_int8_follows(matrix, want, weight):
    for name in ("mx", "rx", "my", "ry"):
        assert_close(getattr(matrix, name), getattr(want, name), name)
    exact = (weight - want.my[:, None] - want.mx) / want.rx / want.ry[:, None]
    assert np.abs(matrix.codes / 255 - exact).max() <= 0.5 / 255 + _TIE
    assert np.abs(want.codes / 255 - exact).max() <= 0.5 / 255 + 1e-12


def _assert_nf4_follows(matrix, want, weight):
    assert np.array_equal(matrix.absmax, want.absmax.astype(F32))
    ours, nearest = (np.abs(reference.dequantize(each) - weight) for each in (matrix, want))
    assert (ours - nearest).max() <= _TIE * want.absmax.max()
    assert weight.shape[1] % 2 == 0 or not (matrix.codes[:, -1] >> 4).any()


EVERY_OP = [kind(form, (67, 131)) for kind in (Quantize, Dequantize) for form in (INT8, NF4)]

CASES = [
    *(Quantize(form, shape) for form in (INT8, NF4) for shape in [(131, 67), (256, 256)]),
    *(Quantize(Format(size), (67, 131)) for size in (32, 7, 1000)),
    Quantize(INT8, (67, 131), BF16, transposed),
    Quantize(NF4, (67, 131), F16, stepped),
    Quantize(NF4, (67, 131), F64),
    *(Dequantize(Format(size), (67, 131)) for size in (7, 2**40)),
    Dequantize(INT8, (72, 128), BF16),
    Dequantize(NF4, (67, 131), F16, shifted),
    Dequantize(INT8, (67, 131), F32, transposed),
    *(Dequantize(form, shape) for form in (INT8, NF4) for shape in [(0, 8), (8, 0)]),
]

TINY = [Quantize(INT8, (5, 9)), Quantize(Format(4), (5, 9)), Dequantize(NF4, (3, 75)), Dequantize(INT8, (544, 8))]

# Seventeen whole tiles down make two bands of nine, which leaves a job over.
LARGE = [Dequantize(form, (544, 256), BF16) for form in (INT8, NF4)]


def cross_product():
    for form, shape in product((INT8, NF4), [(50257, 40), (9, 2**18 + 1), (1024, 1024)]):
        yield Quantize(form, shape, F16)
    yield from (Dequantize(form, (67, 3 * form.grain)) for form in GGML.values())
    yield from (Quantize(Format(size), (5, 1001)) for size in (1, 2, 4096, 2**40))
    for form, dtype, layout in product((INT8, NF4, Format(7)), (F32, F16, BF16), (packed, ragged)):
        yield from (Dequantize(form, shape, dtype, layout) for shape in [(264, 512), (131, 333)])
