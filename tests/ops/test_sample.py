"""`sample` on ties, extremes and masks, with the tokens written out."""

import numpy as np
import pytest

import nkern as nk
from tests.support.checking import on
from tests.support.targets import HARDWARE

ALMOST_ONE = 1 - 2.0**-24
INF, NAN = np.inf, np.nan


def drawn(device, row, numbers, **options):
    logits = on(device, [row] * len(numbers))
    tokens = nk.sample(logits, on(device, numbers), **options)
    assert (tokens.dtype, tokens.device) == (np.int32, device)
    return nk.to_numpy(tokens).tolist()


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
        ([1, 5, 2, 5], {"top_k": 1}, [1, 1, 3, 3]),
        ([0, 0.2, 0.1, 0.3], {"top_k": 3}, [1, 1, 2, 3]),
        ([NAN, 0, -INF, 0], {"top_k": 3}, [1, 1, 3, 3]),
        ([0, 0, 0, 0], {"top_k": 10**30}, [0, 1, 2, 3]),
        ([0, 0.2, 0.1, 0.3], {"top_k": 2, "top_p": 0.5}, [3, 3, 3, 3]),  # Of all four, that share would be two tokens.
        ([0, 0.2, 0.1, 0.3], {"min_p": 0.85}, [1, 1, 3, 3]),
        ([0, 0.2, 0.1, 0.3], {"min_p": 0.85, "top_p": 0.5}, [1, 1, 3, 3]),
        ([1, 5, 2, 5], {"min_p": 1}, [1, 1, 3, 3]),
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
