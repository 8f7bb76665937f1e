"""What a case is, how it runs, and how near the float64 reference its results must be."""

import importlib
import inspect
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import nkern as nk
from nkern import reference
from nkern.ir.schema import OPS
from tests.support.layouts import GUARD, Placed, bits, packed

FLOATS = F32, F16, BF16, F64 = "float32", "float16", "bfloat16", "float64"

_FAMILIES = {}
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

    Each file in tests/families has a subclass, which overrides what is special in its ops. As `Path` does, `Case`
    itself gives an instance of the subclass that suits: the one that is declared with the op's `family`.
    """

    library, oracle = nk, reference
    """Where the op and its float64 form are found by name."""
    updated = ()
    """The arrays that the op writes, whose new values the reference returns after the results."""
    constants = ()
    """The float arrays that have no gradient."""
    slow_on = ()
    """The targets on which it waits for --thorough."""
    spreads_nan = True
    """Whether NaN in an input gives the reference's results."""
    may_be_zero = False
    """Whether a result may be all zeros, which in a listed case would be a sign that it tests nothing."""

    def __init_subclass__(cls, family=None):
        if family:
            _FAMILIES[family] = cls

    def __new__(cls, *given, **named):
        if cls is not Case:
            return super().__new__(cls)
        family = OPS[given[0]].family
        importlib.import_module(f"tests.families.{family}")
        return super().__new__(_FAMILIES.get(family, Case))

    def __init__(self, op, shape, dtype=F32, layout=packed, /, *, out=(), **arguments):
        self.op, self.shape, self.dtype, self.layout = op, shape, dtype, layout
        self.outs = out if type(out) is tuple else (out,)
        self.parameters = list(inspect.signature(getattr(self.library, op)).parameters)
        self.arguments = self._defaults() | arguments
        words = [op, self._extent(), dtype, layout.__name__]
        words += [f"{name}={spelled(value)}" for name, value in (arguments | ({"out": out} if out else {})).items()]
        self.name = "-".join(words)

    def __repr__(self):
        return self.name

    @property
    def schema(self):
        """Of the op that it calls, of those behind its function."""
        return OPS.get(self.op)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def arrays(self):
        return {name: spec for name, spec in self.arguments.items() if isinstance(spec, A)}

    @property
    def options(self):
        return {name: value for name, value in self.arguments.items() if name not in self.arrays}

    @property
    def wide_options(self):
        """Those that mean something where all is float64."""
        return {name: value for name, value in self.options.items() if name not in ("dtype", "out_dtype")}

    def inputs(self):
        """The seeded values of each array argument."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return {name: self._values(name, spec, rng) for name, spec in self.arrays.items()}

    def run(self, arrays, out=None):
        """The op's results, as a tuple, for `inputs()` as they lie on some device."""
        options = self.options if out is None else self.options | {"out": out}
        return as_tuple(getattr(self.library, self.op)(**options | self._assembled(arrays)))

    def expected(self, inputs):
        """The reference's results, as a tuple."""
        with np.errstate(all="ignore"):
            return as_tuple(getattr(self.oracle, self.op)(**self.wide_options | self._assembled(inputs)))

    def slack(self, inputs):
        """The error that the contract allows each element of the result, beyond what `assert_close` does."""
        return 0

    def slacks(self, inputs):
        """The same for each result, where they differ."""
        return [self.slack(inputs)] * 3

    def terms(self, inputs):
        """For each result, how large the terms are that make up each element.

        A drawn case may have one element, or terms that all but cancel, so its results' size is no guide to error.
        """
        return [0]

    def assert_results(self, results, expected, inputs):
        """`results` are on the host, and are followed by the arrays that were updated."""
        for number, (got, want) in enumerate(zip(results, expected, strict=True)):
            if want is not None:
                assert want.any() or self.may_be_zero or not self.size, "the case is too weak: zeros would pass"
                assert_close(got, want, f"result {number}", slack=self.slack(inputs))

    def primal(self, inputs):
        """For a `_bwd` op: the forward op's arrays, in their gradients' order, and the `inputs` that go with them."""
        return {name: x for name, x in inputs.items() if not name.startswith("grad")}, inputs

    def twin(self):
        """The forward op in torch, which takes the same arguments, or None."""
        from tests.support.torch_twins import TORCH

        return TORCH.get(self.op.removesuffix("_bwd"))

    def layout_of(self, spec, shape):
        return spec.layout or (self.layout if shape == self.shape else packed)

    def guard_of(self, name, values):
        """A stray read of a NaN shows in the result, but a stray write of one would hide among them."""
        return GUARD if values.dtype.kind in "iu" or name in (*self.outs, *self.updated) else np.nan

    def result_dtypes(self, inputs):
        """Each result has the dtype of its primal: the op's arrays in order, but for incoming gradients."""
        primals = [name for name in self._defaults() if not name.startswith("grad")]
        dtypes = [inputs[name].dtype if name in inputs else None for name in primals]
        return [self.options.get("dtype") or self.options.get("out_dtype") or dtypes[0], *dtypes[1:]]

    def _defaults(self):
        return {name: A() for name in self.parameters if name in OPS[self.op].required}

    def _extent(self):
        return "x".join(map(str, self.shape)) or "scalar"

    def _assembled(self, arrays):
        return arrays

    def _values(self, name, spec, rng):
        return self._normal(spec, rng).astype(spec.dtype or self.dtype)

    def _normal(self, spec, rng):
        shape = self.shape if spec.shape is None else spec.shape
        return np.asarray(rng.normal(0.5 if spec.mean is None else spec.mean, spec.std or 2, shape))


def ops_of(*families):
    """The names of their public ops."""
    return [op.name for op in OPS.values() if op.family in families and not op.variant and op.name in nk.__all__]


def with_gradients(*ops):
    return [name for op in ops for name in (op, f"{op}_bwd")]


def magnitudes(inputs):
    return {name: np.abs(x.astype(np.float64)) for name, x in inputs.items()}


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


def check(case, device, inputs=None):
    """Run `case`, on its own inputs or on these, with each array among guards. Check results, guards and inputs."""
    placed = {name: _place_input(case, name, x, device) for name, x in (inputs or case.inputs()).items()}
    values = {name: each.values for name, each in placed.items()}
    expected, dtypes = case.expected(values), case.result_dtypes(values)
    if "out" in case.parameters:
        wanted = expected[: len(expected) - len(case.updated)]
        outs = [
            None
            if want is None
            else placed[spec]
            if isinstance(spec, str)
            else _place_out(case, spec, want, dtype, device)
            for want, spec, dtype in zip(wanted, case.outs + (A(),) * len(wanted), dtypes)
        ]
        arrays = tuple(out and out.array for out in outs)
        assert list(map(id, _call(case, placed, arrays if len(arrays) > 1 else arrays[0]))) == list(map(id, arrays))
        results = [out and out.read() for out in outs]
    else:
        outs, results = [], [nk.to_numpy(result) for result in _call(case, placed, None)]
        assert [result.dtype for result in results] == dtypes[: len(results)]

    case.assert_results(results + [placed[name].read() for name in case.updated], expected, values)
    for name, each in placed.items():
        assert each in outs or name in case.updated or each.is_untouched(), f"{name} was written"
    return placed, outs


def check_twice(case, device):
    """Check `case`; then, where the same kernel serves, see that new results get its dtypes and its very bits."""
    inputs, outs = check(case, device)
    if outs and case.layout is packed and not case.outs:
        again = inputs | {name: _place_input(case, name, inputs[name].values, device) for name in case.updated}
        for result, out in zip(_call(case, again, None), outs, strict=True):
            assert (result is None) == (out is None)
            if out:
                assert (result.device, result.dtype, result.shape) == (device, out.values.dtype, out.values.shape)
                assert np.array_equal(bits(nk.to_numpy(result)), bits(out.read()))
        for name in case.updated:
            assert np.array_equal(bits(again[name].read()), bits(inputs[name].read()))


def _call(case, inputs, out):
    return case.run({name: placed.array for name, placed in inputs.items()}, out)


def _place_input(case, name, values, device):
    return Placed(values, device, case.layout_of(case.arrays[name], values.shape), case.guard_of(name, values))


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
