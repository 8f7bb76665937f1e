"""`sample`."""

from itertools import cycle, product

import numpy as np

from tests.support.checking import BF16, F16, F32, F64, A, Case
from tests.support.layouts import flipped, packed, ragged, stepped, transposed

_DOUBT = 32 * 2.0**-23  # Of the total: what float32 masses and their sums may be off by.


class Sample(Case):
    """Logits lie on a grid, so that those which differ have different float32 masses, and some tie."""

    spreads_nan = False

    def __init__(self, shape, dtype=F32, layout=packed, /, **options):
        super().__init__("sample", shape, dtype, layout, **options)

    def assert_results(self, results, expected, inputs):
        (got,), (want,), options = results, expected, {"temperature": 1, "top_p": 1} | self.options
        assert want.any() or self.may_be_zero or self.shape[-1] == 1, "the case is too weak: zeros would pass"
        for place in map(tuple, np.argwhere(got != want)):
            row, number = inputs["logits"][place].astype(F64), inputs["uniform"][place]
            assert options["temperature"] and got[place] in _allowed(row, number, **options)

    def layout_of(self, spec, shape):
        return spec.layout or (self.layout if shape else packed)

    def guard_of(self, name, values):
        """NaN is never drawn, so a stray read of one would not show."""
        return 1000

    def result_dtypes(self, inputs):
        return ["int32"]

    def _defaults(self):
        return {"logits": A(), "uniform": A(layout=stepped)}

    def _values(self, name, spec, rng):
        if name == "uniform":
            return rng.random(self.shape[:-1], F32).astype(F64 if self.dtype == F64 else F32)
        return (np.round(rng.normal(0, 3, self.shape) * 1024) / 1024).astype(self.dtype)


def _allowed(row, number, temperature, top_p, top_k=None, min_p=0):
    """The reference's token, and those that sums a few roundings away would choose."""
    masses = np.exp((row - row.max()) / temperature)
    masses *= masses >= np.sort(masses)[-(top_k or len(row)) :][0]
    ordered = np.sort(masses)[::-1]
    first, last = np.searchsorted(ordered.cumsum() / masses.sum(), [top_p - _DOUBT, top_p + _DOUBT])
    tokens = set()
    for least in np.unique(ordered[first : last + 1]) if top_p < 1 else [0]:
        kept = np.flatnonzero(masses >= max(least, min_p, 1e-300))
        running = masses[kept].cumsum()
        low, high = np.searchsorted(running / running[-1], [number - _DOUBT, number + _DOUBT])
        tokens.update(kept[low : high + 1].tolist())
    return tokens


_SHAPES = [(8, 50257), (200, 7), (8, 65536), (50, 1000), (5, 1)]
_SETTINGS = [
    {"temperature": temperature, "top_p": top_p}
    for temperature, top_p in [(0, 0.5), (1, 1), (0.7, 0.9), (1, 0), (1.5, 0.3), (4, 0.999)]
]
_CUTS = [{"top_k": 40, "temperature": 3}, {"min_p": 0.1}, {"top_k": 9, "top_p": 0.8, "min_p": 0.05, "temperature": 2}]
_BATCHES = [(9, 1000), (3, 4, 1), (3, 4, 1000), (1000,)]
_VIEWS = [ragged, flipped, transposed]

EVERY_OP = [Sample((50, 1000), top_p=0.9)]

# Only a diagonal of each product: Mesa compiles anew for each width and each option.
CASES = [
    *(Sample(shape, **setting) for shape, setting in zip(cycle(_SHAPES), _SETTINGS)),
    *(Sample(shape, F32, layout, top_p=0.9) for shape, layout in zip(_BATCHES, cycle(_VIEWS))),
    *(Sample((50, 1001), dtype, top_p=0.9) for dtype in (F16, BF16, F64)),
    *(Sample((50, 1000), **cuts) for cuts in _CUTS),
]

LARGE = [
    *(Sample(shape, **setting) for shape, setting in product(_SHAPES, _SETTINGS)),
    *(Sample(shape, F32, layout, top_p=0.9) for shape, layout in product(_BATCHES, _VIEWS)),
    *(Sample((8, 50257), dtype, **cuts) for dtype, cuts in product((F32, F16, BF16, F64), _CUTS)),
]

TINY = [Sample((1, 37), temperature=temperature, top_p=0.9, top_k=5, min_p=0.01) for temperature in (0, 0.7)]
