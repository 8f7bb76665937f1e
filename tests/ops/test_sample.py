"""`sample` on every target, against the float64 reference."""

from itertools import product

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import BF16, F16, F32, F64, on
from tests.support.layouts import GUARD, Placed, flipped, packed, ragged, stepped, transposed
from tests.support.targets import HARDWARE

_DOUBT = 32 * 2.0**-23  # Of the total: what float32 masses and their sums may be off by.
ALMOST_ONE = 1 - 2.0**-24
INF, NAN = np.inf, np.nan


def allowed(row, number, temperature, top_p):
    """The reference's token, and those that sums a few roundings away would choose."""
    masses = np.exp((row - row.max()) / temperature)
    ordered = np.sort(masses)[::-1]
    first, last = np.searchsorted(ordered.cumsum() / masses.sum(), [top_p - _DOUBT, top_p + _DOUBT])
    tokens = set()
    for least in np.unique(ordered[first : last + 1]) if top_p < 1 else [0]:
        kept = np.flatnonzero(masses >= least)
        running = masses[kept].cumsum()
        low, high = np.searchsorted(running / running[-1], [number - _DOUBT, number + _DOUBT])
        tokens.update(kept[low : high + 1].tolist())
    return tokens


def check(device, shape, dtype=F32, layout=packed, temperature=1.0, top_p=1.0):
    """Logits lie on a grid, so that those which differ have different float32 masses, and some tie."""
    random = np.random.default_rng(shape)
    values = (np.round(random.normal(0, 3, shape) * 1024) / 1024).astype(dtype)
    logits = Placed(values, device, layout, guard=1000)
    numbers = Placed(random.random(shape[:-1], F32).astype(F64 if dtype == F64 else F32), device, stepped)
    out = Placed(np.full(shape[:-1], GUARD, np.int32), device, layout if shape[:-1] else packed)
    options = {"temperature": temperature, "top_p": top_p}
    assert nk.sample(logits.array, numbers.array, **options, out=out.array) is out.array
    got, want = out.read(), reference.sample(values, numbers.values, **options)
    assert want.any() or shape[-1] == 1, "the case is too weak: zeros would pass"
    for place in map(tuple, np.argwhere(got != want)):
        assert temperature and got[place] in allowed(values[place].astype(F64), numbers.values[place], **options)
    assert logits.is_untouched() and numbers.is_untouched()


def drawn(device, row, numbers, **options):
    logits = on(device, [row] * len(numbers))
    tokens = nk.sample(logits, on(device, numbers), **options)
    assert (tokens.dtype, tokens.device) == (np.int32, device)
    return nk.to_numpy(tokens).tolist()


def crossed(first, second):
    """Every pair, and on WebGPU by default only a diagonal: Mesa compiles anew for each width and each option."""
    diagonal = {(i % len(first), i % len(second)) for i in range(max(len(first), len(second)))}
    return [
        pytest.param(target, a, b, marks=[pytest.mark.thorough] * (target == "webgpu" and (i, j) not in diagonal))
        for target, (i, a), (j, b) in product(HARDWARE, enumerate(first), enumerate(second))
    ]


SHAPES = [(8, 50257), (200, 7), (8, 65536), (50, 1000), (5, 1)]
SETTINGS = [(0, 0.5), (1, 1), (0.7, 0.9), (1, 0), (1.5, 0.3), (4, 0.999)]


@pytest.mark.parametrize(("target", "shape", "setting"), crossed(SHAPES, SETTINGS), ids=str)
def test_tokens_are_the_references(device, shape, setting):
    check(device, shape, temperature=setting[0], top_p=setting[1])


@pytest.mark.on("simulator")
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_few_tokens(device, temperature):
    check(device, (1, 37), temperature=temperature, top_p=0.9)


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("dtype", [F16, BF16, F64])
def test_dtypes(target, device, dtype):
    if (target, dtype) == ("webgpu", F64):
        pytest.skip("WebGPU has no float64")
    check(device, (50, 1001), dtype, top_p=0.9)


@pytest.mark.parametrize(
    ("target", "shape", "layout"), crossed([(9, 1000), (3, 4, 1), (3, 4, 1000), (1000,)], [ragged, flipped, transposed])
)
def test_views(device, shape, layout):
    check(device, shape, layout=layout, top_p=0.9)


@pytest.mark.on(*HARDWARE)
def test_many_rows(device):
    logits, numbers = np.tile(np.log([[0.1, 0.5, 0.4]]), (70_000, 1)), np.tile([0.05, 0.3, 0.5, 0.7, 0.9], 14_000)
    tokens = nk.sample(on(device, logits), on(device, numbers))
    assert nk.to_numpy(tokens).tolist() == [0, 1, 1, 2, 2] * 14_000
    assert nk.sample(on(device, logits[:0]), on(device, numbers[:0])).shape == (0,)


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize(
    ("row", "options", "tokens"),
    [
        ([0, 0, 0, 0], {}, [0, 1, 2, 3]),
        ([0, 0, 0, 0], {"top_p": 0.1}, [0, 1, 2, 3]),
        ([1, 5, 2, 5], {"top_p": 0}, [1, 1, 3, 3]),
        ([1, 5, 2, 5], {"temperature": 0}, [1, 1, 1, 1]),
        ([1, 5, 2, 5], {"temperature": 1e-30}, [1, 1, 3, 3]),
        ([1, 5, 2, 5], {"temperature": 1e-300}, [1, 1, 1, 1]),
        ([-INF, 5, 5, -INF], {"temperature": 3e38}, [1, 1, 2, 2]),
        ([-INF, 0, 0, -INF], {}, [1, 1, 2, 2]),
        ([NAN, 0, 0, NAN], {"top_p": 0.9}, [1, 1, 2, 2]),
        ([NAN, -7, NAN, -3], {"temperature": 0}, [3, 3, 3, 3]),
        ([0, INF, 0, INF], {}, [1, 1, 1, 1]),
        ([NAN, -INF, NAN, -INF], {}, [0, 0, 0, 0]),
        ([-3e38, 3e38, 0, 3e38], {}, [1, 1, 3, 3]),
        ([-1e30, -1e30, -2e30, -1e31], {"top_p": 0.6}, [0, 0, 1, 1]),
    ],
    ids=str,
)
def test_ties_and_extremes(device, row, options, tokens):
    assert drawn(device, row, [0, 0.25, 0.5, ALMOST_ONE], **options) == tokens


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("vocabulary", [50257, pytest.param(65536, marks=pytest.mark.thorough)])
def test_a_masked_token_is_never_drawn(device, vocabulary):
    row, places = np.full(vocabulary, -INF), [777, 30_001, vocabulary - 300]
    row[places] = 0.1, 0.7, 0.7
    assert drawn(device, row, [0, 0.4, ALMOST_ONE, 1]) == [*places, places[2]]
    assert drawn(device, row, [0, 0.4, ALMOST_ONE, 1], top_p=0.5) == [places[1], places[1], places[2], places[2]]
    assert drawn(device, row, [0.9], temperature=0) == [places[1]]
    row[-1] = 1
    assert drawn(device, row, [0], temperature=0) == drawn(device, row, [ALMOST_ONE]) == [vocabulary - 1]
