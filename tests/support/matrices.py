"""Quantised matrices, and the cases that take one.

A quantised matrix is drawn as its parts, so that these cases need no quantiser and each part lies among guards.
"""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import nkern as nk
from nkern.core.strides import ceil_div
from nkern.ir import formats
from tests.support.checking import F16, F32, A, Case
from tests.support.layouts import before_a_closed_page, bits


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
            return {"codes": Bytes("uint8", (rows, ceil_div(columns, 2)), std=256), "absmax": blocks}
        return {
            "codes": Bytes("uint8", (rows, columns), std=256),
            "mx": A(F32, (columns,), std=unit / 5, mean=-unit),
            "rx": A(F32, (columns,), std=unit / 3, mean=2 * unit),
            "my": A(F32, (rows,), std=unit / 20, mean=0),
            "ry": A(F32, (rows,), std=0.1, mean=1),
        }

    def matrix(self, parts, shape):
        return nk.NF4Matrix(*parts, shape, self.block_size) if self.block_size else nk.Int8Matrix(*parts)

    def quantize(self, weight, module=nk):
        return module.quantize_nf4(weight, self.block_size) if self.block_size else module.quantize_int8(weight)


@dataclass(frozen=True)
class Ggml(Format):
    """A BlockMatrix. K is a multiple of its `grain`."""

    name: str = ""

    def __str__(self):
        return self.name

    @property
    def grain(self):
        return formats.GGML[self.name].grain

    def parts(self, rows, columns):
        """Any bytes, and floats of both signs. A k format's scales and offsets have six bits."""
        form = formats.GGML[self.name]
        reach = 128 if form.levels else 2 ** (8 // form.codes_per_byte + form.high_bits) - form.zero
        unit = 1 / math.sqrt(max(columns, 1)) / (64 if form.grain > form.block_size else 1)

        def spec(part, shape):
            if part.dtype != F16:
                return Bytes(part.dtype, shape, std=64 if part.per == "block" and not form.scale_zero else 256)
            return A(F16, shape, std=unit if "offsets" in part.name else unit / reach, mean=0)

        return {part.name: spec(part, shape) for part, shape in form.shapes(rows, columns, form.block_size).items()}

    def matrix(self, parts, shape):
        return nk.BlockMatrix._of(self.name, parts)

    def quantize(self, weight, module=nk):
        return module.quantize(weight, self.name)


class Bytes(A):
    """Uniform below `std`."""


INT8, NF4 = Format(), Format(64)
GGML = {name: Ggml(form.block_size, name) for name, form in formats.GGML.items()}
EVERY_FORMAT = {"int8": INT8, "nf4": NF4, **GGML}


def some_formats(*usual):
    """Parameters for every format, of which all but these wait for --thorough."""
    return [pytest.param(name, marks=() if name in usual else pytest.mark.thorough) for name in EVERY_FORMAT]


def seeded(format, shape, seed=0):
    """A matrix of any format, on the host, whose product with normal numbers is of about unit size."""
    form, rng = EVERY_FORMAT[format], np.random.default_rng(seed)

    def drawn(spec):
        if isinstance(spec, Bytes):
            return rng.integers(spec.std, size=spec.shape, dtype=np.uint8)
        return rng.normal(spec.mean, spec.std, spec.shape).astype(spec.dtype)

    return form.matrix([drawn(spec) for spec in form.parts(*shape).values()], shape)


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
        if isinstance(spec, Bytes):
            return rng.integers(spec.std, size=spec.shape, dtype=np.uint8)
        if spec.shape is None:
            usual = self._usual()[name]
            spec = spec._replace(shape=usual.shape, std=spec.std or usual.std, mean=spec.mean or usual.mean)
        return super()._values(name, spec, rng)


def offset_sizes(matrix):
    """Of the terms of each weight that do not depend on its code. They may be summed apart, and mostly cancel."""
    if matrix.format == "int8":
        return np.abs(matrix.my)[:, None] + np.abs(matrix.mx)
    if not hasattr(matrix, "offsets"):
        return 0
    offsets = np.abs(matrix.offsets.astype(float)).repeat(matrix.block_size, 1)
    return offsets * (np.abs(matrix.super_offsets).repeat(256, 1) if hasattr(matrix, "super_offsets") else 1)


def fetched(matrix):
    return [nk.to_numpy(part) for part in matrix._arrays]


def assert_same_matrix(found, wanted):
    assert (found.format, found._sizes) == (wanted.format, wanted._sizes)
    for part, other in zip(fetched(found), fetched(wanted), strict=True):
        assert part.dtype == other.dtype and np.array_equal(bits(part), bits(other))


def assert_reads_nothing_past(x, weight, moved):
    """`moved` is `weight`, with each of its arrays `before_a_closed_page`."""
    y = nk.linear(x, weight)
    assert y.any() and np.array_equal(nk.linear(before_a_closed_page(x), moved), y)
