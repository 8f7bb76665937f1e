"""What a case is, how it runs, and how near the float64 reference its results must be."""

import inspect
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import nkern as nk
from nkern import reference
from tests.support.layouts import GUARD, Placed, bits, packed

F16, BF16, F32, F64 = "float16", "bfloat16", "float32", "float64"

_ROW_ARRAYS = ("grad", "x", "a", "b", "y", "residual", "pre_norm", "table")
_PARAMETERS = ("weight", "bias")
_ARITHMETIC_ERROR = {False: 1e-5, True: 1e-13}  # Of the signal, by whether the arithmetic is float64.


class A(NamedTuple):
    """An array argument, where it differs from the rest of its case."""

    dtype: str | None = None
    shape: tuple | None = None
    layout: Callable | None = None
    std: float | None = None
    mean: float | None = None


class Case:
    """`nk.op` on seeded arrays of one shape, dtype and layout.

    A keyword is an option of the op, an `A` for an array that differs, or None for an absent weight or bias.
    `out` is an `A`, or the name of an input to work in place, or a tuple of those.
    """

    def __init__(self, op, shape, dtype=F32, layout=packed, /, *, out=(), **arguments):
        self.op, self.shape, self.dtype, self.layout = op, shape, dtype, layout
        self.outs = out if type(out) is tuple else (out,)
        self.parameters = list(inspect.signature(getattr(nk, op)).parameters)
        self.arguments = self._defaults() | arguments
        words = [op, self._extent(), dtype, layout.__name__]
        words += [f"{name}={spelled(value)}" for name, value in (arguments | ({"out": out} if out else {})).items()]
        self.name = "-".join(words)

    def __repr__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def arrays(self):
        return {name: spec for name, spec in self.arguments.items() if isinstance(spec, A)}

    @property
    def options(self):
        return {name: value for name, value in self.arguments.items() if name not in self.arrays}

    def inputs(self):
        """The seeded values of each array argument."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return {name: self._values(name, spec, rng) for name, spec in self.arrays.items()}

    def run(self, arrays, out=None):
        """The op's results, as a tuple, for `inputs()` as they lie on some device."""
        return as_tuple(getattr(nk, self.op)(**self._assembled(arrays), **self.options, out=out))

    def expected(self, inputs):
        """The reference's results, as a tuple."""
        options = {name: value for name, value in self.options.items() if name not in ("dtype", "out_dtype")}
        with np.errstate(all="ignore"):
            return as_tuple(getattr(reference, self.op)(**self._assembled(inputs), **options))

    def slack(self, inputs):
        """The error that the contract allows each element of the result, beyond what `assert_close` does."""
        return 0

    def layout_of(self, spec, shape):
        return spec.layout or (self.layout if shape == self.shape else packed)

    def result_dtypes(self, inputs):
        """Each result has the dtype of its primal: the op's arrays in order, but for incoming gradients."""
        primals = [name for name in self.parameters if name in _ROW_ARRAYS[1:] + _PARAMETERS]
        dtypes = [inputs[name].dtype if name in inputs else None for name in primals]
        return [self.options.get("dtype") or self.options.get("out_dtype") or dtypes[0], *dtypes[1:]]

    def _defaults(self):
        return {name: A() for name in self.parameters if name in _ROW_ARRAYS + _PARAMETERS}

    def _extent(self):
        return "x".join(map(str, self.shape)) or "scalar"

    def _assembled(self, arrays):
        return arrays

    def _values(self, name, spec, rng):
        channels = (self.shape[1 if self.op.startswith("group_norm") else -1],) if name in _PARAMETERS else None
        shape = spec.shape if spec.shape is not None else channels or self.shape
        if name == "indices":
            return rng.integers(self.shape[0], size=shape).astype(spec.dtype)
        values = rng.normal(0.5 if spec.mean is None else spec.mean, spec.std or 2, shape)
        if name == "y":
            values = reference.softmax(values, self.options.get("axis", -1))
        if name == "mask":
            values = np.where(values < -1, -np.inf, values)
        return np.asarray(values).astype(spec.dtype or self.dtype)


def spelled(value):
    if isinstance(value, A):
        return "+".join(spelled(field) for field in value if field is not None) or "given"
    if isinstance(value, tuple):
        return ",".join(map(spelled, value))
    return getattr(value, "__name__", str(value))


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def on(device, values, dtype=F32):
    """A new Array of `values`. NumPy does the cast, so that no kernel is needed."""
    return nk.asarray(np.array(values, dtype), device=device)


def noise(shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).normal(0.5, 2, shape).astype(dtype)


def check(case, device):
    """Run `case` into guarded outputs, and check its values, its guards and its inputs."""
    inputs = _place_inputs(case, device)
    values = {name: placed.values for name, placed in inputs.items()}
    expected = case.expected(values)
    specs = case.outs + (A(),) * len(expected)
    outs = [
        None if want is None else inputs[spec] if isinstance(spec, str) else _place_out(case, spec, want, dtype, device)
        for want, spec, dtype in zip(expected, specs, case.result_dtypes(values))
    ]
    arrays = tuple(out and out.array for out in outs)
    results = _call(case, inputs, arrays if len(arrays) > 1 else arrays[0])

    assert list(map(id, results)) == list(map(id, arrays))
    for number, (out, want) in enumerate(zip(outs, expected)):
        if out:
            assert want.any() or not case.size, "the case is too weak: zeros would pass"
            assert_close(out.read(), want, f"result {number}", slack=case.slack(values))
    for name, placed in inputs.items():
        assert placed in outs or placed.is_untouched(), f"{name} was written"
    return inputs, outs


def check_twice(case, device):
    """Check `case`; then, where the same kernel serves, see that new results get its dtypes and its very bits."""
    inputs, outs = check(case, device)
    if case.layout is packed and not case.outs:
        for result, out in zip(_call(case, inputs, None), outs, strict=True):
            assert (result is None) == (out is None)
            if out:
                assert (result.device, result.dtype, result.shape) == (device, out.values.dtype, out.values.shape)
                assert np.array_equal(bits(nk.to_numpy(result)), bits(out.read()))


def _call(case, inputs, out):
    return case.run({name: placed.array for name, placed in inputs.items()}, out)


def _place_inputs(case, device):
    placed = {}
    for name, values in case.inputs().items():
        # A stray read of a NaN shows in the result, but a stray write of one would hide among them.
        guard = GUARD if values.dtype.kind in "iu" or name in case.outs else np.nan
        placed[name] = Placed(values, device, case.layout_of(case.arrays[name], values.shape), guard)
    return placed


def _place_out(case, spec, want, dtype, device):
    return Placed(np.full(want.shape, GUARD, spec.dtype or dtype), device, case.layout_of(spec, want.shape))


def assert_close(got, want, subject="the result", *, level=None, slack=0):
    """`got` is the float64 `want` but for one rounding to its dtype and a small share of the signal.

    An element's signal is its own size plus `level`, which by default is the root mean square of them all.
    `slack` is a further error that may come before the rounding.
    """
    got, want = nk.to_numpy(got), np.asarray(want, np.float64)
    assert got.shape == want.shape
    info = ml_dtypes.finfo(got.dtype)
    with np.errstate(all="ignore"):
        finite = np.isfinite(want.astype(got.dtype))
        size = np.where(finite, np.abs(want), 0)
        signal = size + (math.sqrt(np.square(size).sum() / max(finite.sum(), 1)) if level is None else level)
        half_step = np.ldexp(1.0, np.frexp(np.maximum(size + slack, float(info.tiny)))[1] - info.nmant - 2)
        allowed = half_step + slack + _ARITHMETIC_ERROR[got.dtype == np.float64] * signal
        wide = got.astype(np.float64)
        alike = np.where(np.isnan(want), np.isnan(wide), wide == np.copysign(np.inf, want))
        wrong = ~np.where(finite, np.abs(wide - want) <= allowed, alike)
    if wrong.any():
        places = [tuple(map(int, place)) for place in np.argwhere(wrong)[:5]]
        lines = [f"at {at}: {wide[at]:.9g}, expected {want[at]:.9g} within {allowed[at]:.2g}" for at in places]
        raise AssertionError("\n".join([f"{subject} ({got.dtype}) has {wrong.sum()} of {want.size} wrong", *lines]))


def assert_reads(result, values, places=6):
    np.testing.assert_allclose(nk.to_numpy(result).astype(np.float64), values, rtol=0, atol=10.0**-places)
