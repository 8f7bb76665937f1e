"""What token shifts and time mixes promise beyond their listed cases."""

import numpy as np
import pytest

import nkern as nk
from tests.families.recurrence import CHANNELS, V4, V5, V6, V7, bwd, usual
from tests.support.checking import F16, F32, check, on
from tests.support.targets import HARDWARE

PUBLIC = [op for op in CHANNELS if op in nk.__all__]


def placed(device, inputs):
    return {name: on(device, values, values.dtype) for name, values in inputs.items()}


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("op", PUBLIC)
def test_pieces_beside_any_neighbours_give_the_result_of_the_whole(device, op):
    case = usual(op, [150, 40, 77])
    inputs, random = case.inputs(), np.random.default_rng(0)
    (want, want_state), before = case.expected(inputs), inputs.pop("state")
    got, state = np.full(case.shape, np.nan, F32), on(device, before)
    waiting = np.split(np.arange(len(got)), np.cumsum(case.lengths)[:-1])
    for turn in [(1, 0, 2), (1, 1, 1), (65, 3, 0), (0, 0, 33), (16, 32, 17), (1, 1, 1), (66, 3, 23)]:
        order = random.permutation(len(turn))
        rows = np.concatenate([waiting[i][: turn[i]] for i in order])
        waiting = [rest[taken:] for rest, taken in zip(waiting, turn)]
        piece = {name: values[rows] if values.shape == case.shape else values for name, values in inputs.items()}
        seqs = nk.Sequences([turn[i] for i in order], [case.slots[i] for i in order])
        got[rows] = nk.to_numpy(case.run(placed(device, piece) | {"state": state, "seqs": seqs})[0])
    case.assert_result(got, want)
    case.assert_state(nk.to_numpy(state), want_state, before)


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize(
    ("case", "name"),
    [
        (usual("token_shift"), "x"),
        *((usual(V4), name) for name in ("r", "k", "v")),
        *((usual(V6), name) for name in ("r", "k", "log_decay")),
        *((usual(V7), name) for name in ("v", "log_decay", "a", "b")),
        (usual(V6, channels=(2, 100)), "k"),
        (usual(V7, channels=(2, 100)), "a"),
    ],
    ids=str,
)
def test_nan_spoils_only_what_follows_it_in_its_own_sequence_and_head(device, case, name):
    """One lies just past the end of a head, and one just past the end of a sequence, where a tile may overhang."""
    inputs = case.inputs()
    inputs[name][20].flat[-case.channels[-1]] = inputs[name][41].flat[0] = np.nan
    _, (out,) = check(case, device, inputs)
    got = out.read()
    assert np.isnan(got).any() and np.isfinite(got[:20]).all() and np.isfinite(got[40]).all()


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("op", [V4, V5, V6, V7])
def test_a_decay_may_forget_everything_or_nothing(device, op):
    case = usual(op)
    inputs = case.inputs()
    inputs["log_decay"][..., ::3], inputs["log_decay"][..., 1::3] = -np.inf, 0
    arrays, (out,) = check(case, device, inputs)
    assert np.isfinite(out.read()).all() and np.isfinite(arrays["state"].read()).all()


@pytest.mark.parametrize("op", [V4, V5, V6, V7])
def test_the_tolerance_of_a_long_memory_passes_no_16_bit_decay(op):
    case = usual(op, [1000], channels=8 if op == V4 else (1, 8), memory=2000)
    inputs = case.inputs()
    want, _ = case.expected(inputs)
    case.assert_result(want.astype(F32), want)
    inputs["log_decay"] = np.log(np.exp(inputs["log_decay"]).astype(F16).astype(F32))
    with pytest.raises(AssertionError):
        case.assert_result(case.expected(inputs)[0].astype(F32), want)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(("op", "kind"), [("token_shift", usual), (V4, usual), (V7, usual), (V7, bwd)])
def test_a_new_count_or_length_never_recompiles(device, op, kind):
    from nkern.cpu.runtime.compiler import compiled

    check(kind(op), device)
    built = compiled.cache_info().misses
    for lengths in ([1], [2], [1] * 9, [300, 0]):
        check(kind(op, lengths), device)
    assert compiled.cache_info().misses == built
