"""Cases of matrix products, and the error that the contract allows them.

A quantised matrix is drawn as its parts, so that these cases need no quantiser and each part lies among guards.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import nkern as nk
from nkern import reference
from nkern.core.strides import ceil_div
from tests.support.checking import F32, A, Case
from tests.support.layouts import bits, packed

_SUM_ROUNDINGS = 8  # Of the sum of the terms' sizes. K would be the worst case; tensor cores truncate, which adds up.
_DEVIATIONS = 4  # Bounds on independent errors, added in squares: some nine standard deviations of rounding.
_STEEPEST = 1.13  # Of the activations but squared_relu, it is GELU.


@dataclass(frozen=True)
class Format:
    """A quantised weight: int8, or NF4 if it has a block size."""

    block_size: int | None = None

    def __str__(self):
        return "int8" if self.block_size is None else f"nf4/{self.block_size}"

    def parts(self, rows, columns):
        """Scales that differ everywhere, so that a wrong one shows, and that leave results of about unit size."""
        unit = 1 / math.sqrt(max(columns, 1))
        if self.block_size:
            blocks = A(F32, (rows, ceil_div(columns, self.block_size)), std=unit / 5, mean=unit)
            return {"codes": A("uint8", (rows, ceil_div(columns, 2))), "absmax": blocks}
        return {
            "codes": A("uint8", (rows, columns)),
            "mx": A(F32, (columns,), std=unit / 5, mean=-unit),
            "rx": A(F32, (columns,), std=unit / 3, mean=2 * unit),
            "my": A(F32, (rows,), std=unit / 20, mean=0),
            "ry": A(F32, (rows,), std=0.1, mean=1),
        }

    def matrix(self, parts, shape):
        return nk.NF4Matrix(*parts, shape, self.block_size) if self.block_size else nk.Int8Matrix(*parts)

    def quantize(self, weight, module=nk):
        return module.quantize_nf4(weight, self.block_size) if self.block_size else module.quantize_int8(weight)


INT8, NF4 = Format(), Format(64)


class _Product(Case):
    """The case's layout is that of every array that names none. The parts of a quantised matrix are arrays too."""

    _matrix_name = "weight"

    def __init__(self, op, shape, matrix_shape, dtype, layout, arguments):
        self.matrix_shape = matrix_shape
        super().__init__(op, shape, dtype, layout, **arguments)
        self.format = None
        if isinstance(self.arguments.get(self._matrix_name), Format):
            self.format = self.arguments.pop(self._matrix_name)
            self.arguments |= self.format.parts(*matrix_shape)

    def layout_of(self, spec, shape):
        return spec.layout or self.layout

    def result_dtypes(self, inputs):
        return [self.options.get("out_dtype") or self.dtype]

    def _assembled(self, arrays):
        if not self.format:
            return arrays
        rest = dict(arrays)
        parts = [rest.pop(name) for name in self.format.parts(*self.matrix_shape)]
        return rest | {self._matrix_name: self.format.matrix(parts, self.matrix_shape)}

    def _values(self, name, spec, rng):
        if name == "codes":
            return rng.integers(256, size=spec.shape, dtype=np.uint8)
        if spec.shape is None:
            usual = self._usual()[name]
            spec = spec._replace(shape=usual.shape, std=spec.std or usual.std, mean=spec.mean or usual.mean)
        return super()._values(name, spec, rng)


class Linear(_Product):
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

    def _defaults(self):
        return {"x": A(), "weight": A()}

    def _extent(self):
        return "x".join(map(str, self.sizes))

    def _usual(self):
        weight = A(shape=self.matrix_shape, std=0.5 / math.sqrt(max(self.sizes[-1], 1)), mean=0)
        bias, residual = A(shape=self.sizes[-2:-1], std=1), A(shape=self.sizes[:-1], std=1)
        return {"x": A(shape=self.shape), "weight": weight, "bias": bias, "residual": residual}


class Matmul(_Product):
    def __init__(self, a_shape, b_shape, dtype=F32, layout=packed, /, **arguments):
        super().__init__("matmul", a_shape, b_shape, dtype, layout, arguments)

    @property
    def size(self):
        batch = np.broadcast_shapes(self.shape[:-2], self.matrix_shape[:-2])
        return math.prod((*batch, self.shape[-2], *self.matrix_shape[-2:]))

    def slack(self, inputs):
        return _sum_slack(inputs["a"], inputs["b"])

    def _extent(self):
        return "@".join("x".join(map(str, shape)) for shape in (self.shape, self.matrix_shape))

    def _usual(self):
        return {"a": A(shape=self.shape), "b": A(shape=self.matrix_shape, mean=0)}


class Dequantize(_Product):
    _matrix_name = "matrix"

    def __init__(self, matrix, shape, dtype=F32, layout=packed, /, **arguments):
        super().__init__("dequantize", shape, shape, dtype, layout, {"matrix": matrix, "dtype": dtype} | arguments)


def _sum_slack(a, b):
    unit = float(np.finfo(np.float64 if a.dtype == np.float64 else F32).eps) / 2
    return _SUM_ROUNDINGS * unit * (np.abs(a.astype(np.float64)) @ np.abs(b.astype(np.float64)))


def linear_slack(x, weight):
    """What float32 sums may lose; and with 16-bit `x`, rounding each quantised weight to its dtype. On the host."""
    if not hasattr(weight, "codes"):
        return _sum_slack(x, weight.T)
    sizes = np.abs(reference.dequantize(weight))
    # An int8 weight's three terms may be summed apart, and they mostly cancel.
    offsets = np.abs(weight.my)[:, None] + np.abs(weight.mx) if hasattr(weight, "mx") else 0
    slack = _sum_slack(x, (sizes + 2 * offsets).T)
    if x.dtype.itemsize == 2:
        info, x = ml_dtypes.finfo(x.dtype), np.abs(x.astype(np.float64))
        steps = np.maximum(sizes.T, float(info.tiny)) * float(info.eps) / 2
        slack += np.minimum(x @ steps, _DEVIATIONS * np.sqrt(np.square(x) @ np.square(steps)))
    return slack


def fetched(matrix):
    return [nk.to_numpy(part) for part in matrix._arrays]


def assert_same_matrix(found, wanted):
    assert (type(found), found._sizes) == (type(wanted), wanted._sizes)
    for part, other in zip(fetched(found), fetched(wanted), strict=True):
        assert part.dtype == other.dtype and np.array_equal(bits(part), bits(other))
