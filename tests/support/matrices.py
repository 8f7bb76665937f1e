"""Quantised matrices, and the cases that take one.

A quantised matrix is drawn as its parts, so that these cases need no quantiser and each part lies among guards.
"""

import math
from dataclasses import dataclass

import numpy as np

import nkern as nk
from nkern.core.strides import ceil_div
from tests.support.checking import F32, A, Case
from tests.support.layouts import bits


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


class WithMatrix(Case):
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

    def twin(self):
        return None if self.format else super().twin()

    def _assembled(self, arrays):
        if not self.format:
            return arrays
        rest = dict(arrays)
        parts = [rest.pop(name) for name in self.format.parts(*self.matrix_shape)]
        return rest | {self._matrix_name: self.format.matrix(parts, self.matrix_shape)}

    def _defaults(self):
        return {}

    def _values(self, name, spec, rng):
        if name == "codes":
            return rng.integers(256, size=spec.shape, dtype=np.uint8)
        if spec.shape is None:
            usual = self._usual()[name]
            spec = spec._replace(shape=usual.shape, std=spec.std or usual.std, mean=spec.mean or usual.mean)
        return super()._values(name, spec, rng)


def fetched(matrix):
    return [nk.to_numpy(part) for part in matrix._arrays]


def assert_same_matrix(found, wanted):
    assert (type(found), found._sizes) == (type(wanted), wanted._sizes)
    for part, other in zip(fetched(found), fetched(wanted), strict=True):
        assert part.dtype == other.dtype and np.array_equal(bits(part), bits(other))
