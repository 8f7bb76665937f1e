"""What the gradients of token shifts and time mixes promise beyond their listed cases."""

import numpy as np
import pytest

import nkern as nk
from tests.families.recurrence import V4, V5, V6, V7, bwd
from tests.support.checking import assert_close, check, on
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.on(*HARDWARE)


@pytest.mark.parametrize(("log_decay", "slope"), [(-27, 1.8795288e-12), (-np.inf, 0)])
def test_a_chunks_decay_need_have_no_inverse(device, log_decay, slope):
    ones, zeros, state = (on(device, x) for x in (np.ones((1, 64, 1, 1)), np.zeros((1, 64, 1, 1)), [[[[0]]]]))
    arrays = ones, ones, ones, on(device, np.full(ones.shape, log_decay)), zeros, zeros, state
    _, _, d_v, d_log_decay, _, _, d_state = nk.time_mix_v7_bwd(ones, *arrays)
    for result in (nk.time_mix_v7(*arrays, return_state=True)[0], d_v):
        assert_close(result, np.ones(ones.shape))
    np.testing.assert_allclose(nk.to_numpy(d_log_decay).ravel(), [0] + [slope] * 63, rtol=1e-5)
    np.testing.assert_allclose(nk.to_numpy(d_state).ravel(), [slope], rtol=1e-5)


@pytest.mark.parametrize("op", [V4, V5, V6, V7])
def test_decays_from_almost_none_to_total(device, op):
    """Beside weak decays, a strong one's gradient is right to its own size, and not just small."""
    case = bwd(op, [150, 9])
    inputs, choices = case.inputs(), np.array([-(2.0**-20), -(2.0**-10), -0.25, -5, -27, -60, -1e4, -np.inf], "float32")
    inputs["log_decay"] = log_decay = np.random.default_rng(0).choice(choices, inputs["log_decay"].shape)
    _, outs = check(case, device, inputs)
    got, want = outs[3].read(), case.expected(inputs)[3]
    assert not got[log_decay <= -1e4].any()
    for strong in (-5, -27, -60):
        np.testing.assert_allclose(
            *(x[log_decay == strong] for x in (got, want)), 0, 1e-4 * abs(want[log_decay == strong]).max()
        )


@pytest.mark.parametrize("op", ["token_shift", V5, V6, V7])
def test_pieces_give_the_gradients_of_the_whole(device, op):
    case = bwd(op, [150, 40])
    inputs, forward = case.inputs(), getattr(nk, op)
    want, states = case.expected(inputs), [on(device, inputs.pop("state"))]
    d_state, pieces = on(device, inputs.pop("grad_state")), []
    for first, second in [(range(1), range(150, 183)), (range(1, 70), range(0)), (range(70, 150), range(183, 190))]:
        rows, seqs = [*first, *second], nk.Sequences([len(first), len(second)], case.slots)
        grad, *arrays = (on(device, x[rows] if x.shape == case.shape else x) for x in inputs.values())
        pieces.append((rows, seqs, grad, arrays))
        states.append(forward(*arrays, states[-1], seqs=seqs, return_state=True)[1])
    totals = [np.zeros(x.shape, "float32") for x in want[:-1]]
    for (rows, seqs, grad, arrays), state in reversed(list(zip(pieces, states))):
        *found, d_state = getattr(nk, case.op)(grad, *arrays, state, seqs=seqs, grad_state=d_state)
        for total, part in zip(totals, found, strict=True):
            total[rows if total.shape == case.shape else ...] += nk.to_numpy(part)
    case.assert_results([*totals, nk.to_numpy(d_state)], want, inputs)


@pytest.mark.parametrize(("op", "name"), [(V4, "k"), (V6, "grad"), (V7, "v"), (V7, "log_decay"), (V7, "grad")])
def test_nan_spoils_only_the_gradients_that_depend_on_it(device, op, name):
    case = bwd(op)
    inputs = case.inputs()
    inputs[name][20].flat[-1] = inputs[name][41].flat[0] = np.nan
    _, outs = check(case, device, inputs)
    assert any(np.isnan(out.read()).any() for out in outs[:3])
    assert all(np.isfinite(out.read()[:3]).all() for out in outs[:3])
