"""Drawn ops, shapes, dtypes, strides, offsets, outs, overlaps and special values, against float64 and among guards.

`--variants` and `--examples` set how many; their product is the number of cases on each target.
"""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import nkern as nk
from nkern.core import registry
from nkern.dispatch import op as dispatch
from nkern.dispatch.cache import ProgramCache
from tests.support.checking import F32, assert_close, check
from tests.support.layouts import GUARD, Placed, bits
from tests.support.variants import variants_for

_SPECIALS = st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -0.0, 6e-8, -1e-30, 60_000.0, -60_000.0])
_SHARE = 0.1  # Of an element's terms, which stands in for the root mean square that a listed case is judged by.
_WINDOW = 1 << 18  # Bytes of a WebGPU binding, which a large case then outgrows.
_SLIDE = 2  # The most places along each axis by which an out is moved across its input.


@pytest.mark.listed.with_args(variants_for, option="variants")
def test_drawn_cases(target, device, case, request, monkeypatch):
    variant, passed = case, []
    if target == "webgpu" and variant.large:
        monkeypatch.setattr(registry.resolve(device), "max_binding_size", _WINDOW)
        monkeypatch.setattr(dispatch, "_programs", ProgramCache())

    @hypothesis.seed(variant.seed)
    @hypothesis.settings(
        max_examples=request.config.getoption("examples"),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def check_one(data):
        drawn = variant.case(data.draw)
        hypothesis.note(drawn.name)
        if drawn.updated:
            check(drawn, device)
        else:
            check_drawn(drawn, device, variant.overlapped, data.draw)
        passed.append(drawn.name)

    with np.errstate(all="ignore"):
        check_one()
    request.node.user_properties.append(("drawn", len(passed)))


def check_drawn(case, device, overlapped, draw):
    inputs = {}
    for name, values in with_specials(case, draw).items():
        layout = case.layout_of(case.arrays[name], values.shape)
        if name == overlapped:
            inputs[name] = Overlap(values, device, layout, draw)
        else:
            inputs[name] = Placed(values, device, layout, case.guard_of(name, values))
    values = {name: placed.values for name, placed in inputs.items()}
    expected = case.expected(values)
    outs = [
        inputs[out]
        if isinstance(out, str)
        else out and Placed(np.full(want.shape, GUARD, out.dtype), device, out.layout)
        for out, want in zip(case.outs, expected)
    ]
    arrays = tuple(out and getattr(out, "out", out.array) for out in outs)
    results = case.run({name: each.array for name, each in inputs.items()}, arrays if len(arrays) > 1 else arrays[0])

    judged = zip(results, outs, arrays, expected, case.terms(values), case.result_dtypes(values))
    for number, (result, out, array, want, terms, dtype) in enumerate(judged):
        assert result is array if out or want is None else result.dtype == dtype
        if want is not None:
            got = out.read() if out else nk.to_numpy(result)
            assert_near(got, want, f"result {number}", terms, case.slack(values), values)
    for name, placed in inputs.items():
        assert placed in outs or placed.is_untouched(), f"{name} was written"


def with_specials(case, draw):
    inputs = case.inputs()
    # A quantised product promises less for non-finite input, and has tests of its own for that.
    names = [] if "codes" in inputs else [name for name, x in inputs.items() if x.size and name != "indices"]
    for _ in range(draw(st.integers(0, 3)) if names else 0):
        values = inputs[draw(st.sampled_from(names))]
        values.flat[draw(st.integers(-values.size, values.size - 1))] = draw(_SPECIALS)
    return inputs


def assert_near(got, want, subject, terms, slack, inputs):
    if len(inputs) > 1 and any((np.abs(x.astype(np.float64)) > 1e4).any() for x in inputs.values()):
        # Whether an infinity has met a zero or its opposite on the way depends on the order of the arithmetic.
        got_wide = got.astype(np.float64)
        want = np.where((np.isnan(want) & np.isinf(got_wide)) | (np.isinf(want) & np.isnan(got_wide)), got_wide, want)
    level, slack = (np.nan_to_num(each, posinf=0) for each in (_SHARE * terms, slack))
    assert_close(got, want, subject, level=level, slack=slack + float(np.finfo(F32).tiny))


class Overlap:
    """`values` as `array`, and an `out` of the same shape that is slid across it, and may run the other way."""

    def __init__(self, values, device, layout, draw):
        margins = [(0, min(size, _SLIDE)) for size in values.shape]
        self._whole = Placed(np.pad(values, margins, constant_values=GUARD), device, layout)
        here, self._there = (self._box(values.shape, margins, draw) for _ in range(2))
        self.values, self.array, self.out = (
            self._whole.values[here],
            self._whole.array[here],
            self._whole.array[self._there],
        )

    def read(self):
        """What `out` holds now, having checked that nothing else has changed."""
        after = self._whole.read()
        result = after[self._there].copy()
        after[self._there] = self._whole.values[self._there]
        assert np.array_equal(bits(after), bits(self._whole.values)), "memory outside out was written"
        return result

    @staticmethod
    def _box(shape, margins, draw):
        box = []
        for axis, (size, (_, margin)) in enumerate(zip(shape, margins)):
            start = draw(st.integers(0, margin))
            backwards = size and axis < len(shape) - 1 and draw(st.booleans())
            box.append(
                slice(start + size - 1, start - 1 if start else None, -1) if backwards else slice(start, start + size)
            )
        return tuple(box)
