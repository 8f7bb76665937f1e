"""The time mixes' scans, split along time whether or not the GPU at hand would choose that."""

from unittest import mock

import numpy as np
import pytest

from nkern.cuda.launch import segments
from tests.families.recurrence import V5, V6, V7, bwd, one_layer, usual
from tests.support.checking import BF16, F32, A, check, check_twice
from tests.support.layouts import ragged
from tests.support.targets import planning_afresh

TOKENS = 128
LENGTHS = [3 * TOKENS + 5, 0, 2 * TOKENS, 1, TOKENS + 1]
SIZE = {"channels": (2, 64)}


@pytest.fixture
def split():
    with (
        planning_afresh(),
        mock.patch.object(segments, "segment_tokens", return_value=TOKENS) as tokens,
    ):
        yield tokens
    assert tokens.called


@pytest.mark.on("cuda")
@pytest.mark.parametrize(
    "case",
    [
        *(kind(op, LENGTHS, **SIZE) for op in (V7, V6, V5) for kind in (usual, bwd)),
        *(kind(V7, [3000, 2], **SIZE, memory=2000) for kind in (usual, bwd)),
        usual(V5, [3000, 2], **SIZE, memory=2000),
        usual(V7, LENGTHS, **SIZE, return_state=True),
        usual(V7, (3, 300), BF16, **SIZE, log_decay=A(F32), state=one_layer),
        usual(V6, LENGTHS, channels=(2, 33), state=ragged),
        usual(V7, LENGTHS, channels=(2, 128)),
        bwd(V7, (2, 300), channels=(2, 5)),
    ],
    ids=str,
)
def test_segments_give_the_results_of_the_whole(device, split, case):
    check_twice(case, device)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("kind", [usual, bwd])
@pytest.mark.parametrize("op", [V7, V6])
def test_decays_from_almost_none_to_total(device, split, op, kind):
    """Half of the keys keep their state through several segments."""
    case, choices = kind(op, LENGTHS, **SIZE), np.array([-(2.0**-20), -0.25, -27, -1e4, -np.inf], F32)
    inputs = case.inputs()
    inputs["log_decay"] = np.random.default_rng(0).choice(choices, case.shape)
    inputs["log_decay"][..., ::2] = choices[0]
    case.memory = max(LENGTHS)
    check(case, device, inputs)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("token", [TOKENS - 1, TOKENS, LENGTHS[0] - 1])
@pytest.mark.parametrize(
    ("op", "name"), [*((V7, name) for name in ("r", "k", "v", "log_decay", "a", "b")), (V6, "k"), (V6, "log_decay")]
)
def test_nan_spoils_only_what_depends_on_it(device, split, op, name, token):
    case = usual(op, LENGTHS, **SIZE)
    inputs = case.inputs()
    inputs[name][token, 0, -1] = np.nan
    arrays, (out,) = check(case, device, inputs)
    assert np.isnan(out.read()).any() or np.isnan(arrays["state"].read()).any()
    assert np.isfinite(out.read()[:token]).all() and np.isfinite(out.read()[:, 1]).all()


@pytest.mark.on("simulator")
@pytest.mark.parametrize(
    "case",
    [
        usual(V6, (1, 3), channels=(1, 3)),
        pytest.param(usual(V7, [5, 0, 3], channels=(1, 5)), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_tiny_segments(device, split, case):
    split.return_value = 2
    check(case, device)


@pytest.mark.thorough
@pytest.mark.compiles
@pytest.mark.parametrize("capability", [75, 90])
def test_compiles_to_registers_and_no_calls(split, capability):
    from tests.support.ptx import assert_in_registers, compiled

    listings = compiled(usual(V7, LENGTHS, **SIZE), capability)
    assert len(listings) == 4
    for ptx in listings:
        assert_in_registers(ptx)


@pytest.mark.parametrize(
    ("count", "tokens", "heads", "is_split"),
    [(1, 16384, 4, True), (1, 16384, 32, True), (2, 8192, 12, True), (8, 32768, 64, False), (1, 100, 4, False)],
)
def test_only_a_few_long_sequences_are_split(count, tokens, heads, is_split):
    size = segments.segment_tokens(count, tokens, heads, 132, TOKENS)
    assert size % TOKENS == 0 and (0 < size < tokens // count if is_split else size == 0)
