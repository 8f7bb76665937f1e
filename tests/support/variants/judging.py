"""Checks a drawn case, with special values among its inputs and perhaps an `out` that lies across one of them."""

import numpy as np

import nkern as nk
from tests.support.checking import F32, assert_close
from tests.support.layouts import GUARD, Placed, bits

_SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 6e-8, -1e-30, 60_000.0, -60_000.0]
_SHARE = 0.1  # Of an element's terms, which stands in for the root mean square that a listed case is judged by.
_SLIDE = 2  # The most places along each axis by which an out is moved across its input.


def check_by_terms(case, device, overlapped, draw):
    inputs = {}
    for name, values in _with_specials(case, draw).items():
        layout = case.layout_of(case.arrays[name], values.shape)
        if name == overlapped:
            inputs[name] = _Overlap(values, device, layout, draw)
        else:
            inputs[name] = Placed(values, device, layout, case.guard_of(name, values))
    values = {name: placed.values for name, placed in inputs.items()}
    expected = case.expected(values)
    outs = [
        inputs[out]
        if isinstance(out, str)
        else out and Placed(np.full(want.shape, GUARD, out.dtype), device, out.layout)
        for out, want in zip(case.outs or [None] * len(expected), expected, strict=True)
    ]
    arrays = tuple(out and getattr(out, "out", out.array) for out in outs)
    out = None if not any(outs) else arrays if len(arrays) > 1 else arrays[0]
    results = case.run({name: each.array for name, each in inputs.items()}, out)

    terms, slacks, dtypes = case.terms(values), case.slacks(values), case.result_dtypes(values)
    for number, (result, out, array, want) in enumerate(zip(results, outs, arrays, expected, strict=True)):
        assert result is array if out or want is None else result.dtype == dtypes[number]
        if want is not None:
            got = out.read() if out else nk.to_numpy(result)
            _assert_near(got, want, f"result {number}", terms[number], slacks[number], values)
    for name, placed in inputs.items():
        assert placed in outs or placed.is_untouched(), f"{name} was written"


def _with_specials(case, draw):
    inputs = case.inputs()
    names = [name for name, x in inputs.items() if x.size and x.dtype.kind not in "iu"]
    # A quantised product promises less for non-finite input, and has tests of its own for that.
    for _ in range(draw.choice([0, 0, 1, 3]) if names and case.spreads_nan and "codes" not in inputs else 0):
        values = inputs[draw.choice(names)]
        values.flat[draw.choice([0, -1, draw.randrange(values.size)])] = draw.choice(_SPECIALS)
    return inputs


def _assert_near(got, want, subject, terms, slack, inputs):
    if len(inputs) > 1 and any((np.abs(x.astype(np.float64)) > 1e4).any() for x in inputs.values()):
        # Whether an infinity has met a zero or its opposite on the way depends on the order of the arithmetic.
        got_wide = got.astype(np.float64)
        want = np.where((np.isnan(want) & np.isinf(got_wide)) | (np.isinf(want) & np.isnan(got_wide)), got_wide, want)
    level, slack = (np.nan_to_num(each, posinf=0) for each in (_SHARE * terms, slack))
    assert_close(got, want, subject, level=level, slack=slack + float(np.finfo(F32).tiny))


class _Overlap:
    """`values` as `array`, and an `out` of the same shape that is slid across it, and may run the other way."""

    def __init__(self, values, device, layout, draw):
        margins = [(0, min(size, _SLIDE)) for size in values.shape]
        self._whole = Placed(np.pad(values, margins, "wrap"), device, layout)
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
            start = draw.randint(0, margin)
            backwards = size and axis < len(shape) - 1 and draw.getrandbits(1)
            box.append(
                slice(start + size - 1, start - 1 if start else None, -1) if backwards else slice(start, start + size)
            )
        return tuple(box)
