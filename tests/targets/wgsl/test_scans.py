"""WebGPU's shifts, time mixes and sampling: both tunings, small windows, long loops and the portable limits."""

import numpy as np
import pytest

import nkern as nk
from nkern.wgsl.launch import time_mix
from nkern.wgsl.params import tuning
from nkern.wgsl.runtime import adapter
from tests.families.recurrence import V4, V5, V6, V7, Scan, bwd, usual
from tests.families.sample import Sample
from tests.support.checking import BF16, F16, F32, A, assert_close, check, noise, on
from tests.support.layouts import flipped, packed, ragged, shifted
from tests.support.webgpu import assert_cut_into_windows, workgroup_bytes

pytestmark = pytest.mark.on("webgpu")


def keys_outermost(shape):
    slots, _, width = shape
    return 0, (width, slots * width, 1)


RAGGED, SCATTERED, SLOTS = [11, 0, 1, 19], [70, 0, 150, 1, 40, 3], [40, 1, 0, 17, 33, 9]


@pytest.mark.parametrize(
    "case",
    [Scan(V4, RAGGED, 260, F16), Scan(V7, RAGGED, (2, 128), BF16), Scan(V6, (2, 11), (3, 37), F16, shifted)],
    ids=str,
)
def test_the_scans_of_a_hardware_adapter(device, gpu, monkeypatch, case):
    monkeypatch.setattr(gpu, "tuning", tuning.HARDWARE)
    check(case, device)
    heads = [variant for variant in gpu.runtime.pipelines if variant.template == "heads"]
    assert max(map(workgroup_bytes, heads), default=0) <= adapter.WORKGROUP_BYTES


@pytest.mark.parametrize(
    "case",
    [
        usual("token_shift", SCATTERED, channels=1000, slots=SLOTS),
        usual("token_shift", (50, 3), F16, ragged, channels=1001),
        usual("token_shift", (2, 2), channels=40_000),
        usual("token_shift", [20_000, 3], channels=1),
        Scan("channel_mix", SCATTERED, 1000, slots=SLOTS),
        Scan(V4, SCATTERED, 400, slots=SLOTS, state=keys_outermost),
        Scan(V4, (5, 30), 4000, state=keys_outermost),
        Scan(V5, (9, 50), (20, 16)),
        Scan(V7, SCATTERED, (9, 16), slots=SLOTS),
        Scan(V7, [2, 1], (140, 16), slots=[1, 0]),
    ],
    ids=str,
)
def test_sequences_and_states_larger_than_a_binding(device, bindings, case):
    check(case, device)
    assert_cut_into_windows(bindings)


@pytest.mark.parametrize(
    "case",
    [
        bwd("token_shift", SCATTERED, slots=SLOTS),
        bwd(V4, SCATTERED, slots=SLOTS),
        pytest.param(bwd(V7, SCATTERED, channels=(9, 16), slots=SLOTS), marks=pytest.mark.thorough),
        bwd(V7, [30, 9], slots=[0, 1]),
    ],
    ids=str,
)
def test_gradients_larger_than_a_binding(device, gpu, bindings, case):
    check(case, device)
    assert_cut_into_windows(bindings)
    variants = [variant for variant in gpu.runtime.pipelines if variant.template in ("heads", "chunks")]
    assert max(map(workgroup_bytes, variants), default=0) <= adapter.WORKGROUP_BYTES


def test_more_mixes_than_a_thread_holds(device):
    check(Scan("token_shifts", (2, 3), 8, mixes=A(shape=(9, 8))), device)


def test_what_cannot_be_bound_is_refused(device, bindings):
    x, state = on(device, np.ones((1, 1, 40_000))), on(device, np.ones((1, 3, 40_000)))
    with pytest.raises(nk.DeviceError, match="time_mix_v4: a state of 40000 channels"):
        nk.time_mix_v4(x, x, x, x[0, 0], x[0, 0], state)
    heads = on(device, np.ones((1, 10_000, 1, 4)))
    with pytest.raises(nk.DeviceError, match="time_mix_v7_bwd: 10000 tokens in 1 sequences are more than webgpu can"):
        nk.time_mix_v7_bwd(*[heads] * 7, on(device, np.ones((1, 1, 4, 4))))
    with pytest.raises(nk.DeviceError, match="sample: logits has 40000 tokens in a row, expected at most 32768"):
        nk.sample(x[0], x[0, 0, :1])
    assert not bindings


@pytest.mark.parametrize(("op", "channels"), [("channel_mix", (4,)), ("time_mix_v7", (1, 16))])
def test_more_sequences_than_a_page_of_the_table(device, op, channels):
    check(Scan(op, np.random.default_rng(0).integers(3, size=600).tolist(), channels), device)


def test_more_sequences_than_a_grids_axis(device):
    v, state = noise((70_001, 1, 4)), nk.zeros((70_001, 1, 4, 4), device=device)
    ones = on(device, np.ones((70_001, 1, 1, 4)))
    y = nk.time_mix_v5(ones, ones, on(device, v[:, None]), nk.mul(ones[0, 0], -1), ones[0, 0], state)
    assert_close(y, 4 * v[:, None])
    assert_close(state, np.repeat(v[:, :, None], 4, 2))


def test_a_sequence_too_long_for_one_threads_loop(device):
    length, seqs = 70_001, nk.Sequences([70_001])
    v = np.random.default_rng(0).integers(1, 4, (length, 4))
    zeros, ones, sums = on(device, 0 * v), on(device, np.ones((length, 1, 4))), v.cumsum(0)
    y = nk.time_mix_v4(zeros, zeros, on(device, v), zeros[0], zeros[0], nk.zeros((1, 3, 4), device=device), seqs=seqs)
    assert_close(y, sums / np.arange(1, length + 1)[:, None] / 2)
    state = nk.zeros((1, 1, 4, 4), device=device)
    y = nk.time_mix_v5(ones, ones, on(device, v[:, None]), zeros[:1], ones[0], state, seqs=seqs)
    assert_close(y, 4 * sums[:, None])


@pytest.mark.parametrize("batch", [RAGGED, (3, 11)], ids=["packed", "dense"])
def test_a_sequence_carries_on_in_the_next_dispatch(device, gpu, dispatches, monkeypatch, batch):
    monkeypatch.setattr(time_mix, "_MOST_TOKENS", 5)
    check(Scan(V7, batch, (2, 16), state=packed if batch is RAGGED else flipped), device)
    assert len(dispatches) >= 3


@pytest.mark.parametrize("op", [V4, V7])
def test_a_gradient_carries_on_in_the_next_dispatch(device, gpu, dispatches, monkeypatch, op):
    monkeypatch.setattr(time_mix, "_MOST_TOKENS", 64)
    monkeypatch.setattr(gpu, "tuning", gpu.tuning._replace(most_work=1 << 22))
    check(bwd(op, [150, 0, 64, 70]), device)
    assert len(dispatches) >= 10


def test_new_counts_and_lengths_compile_nothing(device, gpu):
    counts = set()
    for lengths in ([1], [3, 0, 9], [1] * 40):
        check(Scan(V7, lengths, (2, 16)), device)
        counts.add(len(gpu.runtime.pipelines))
    assert len(counts) == 1


def test_sampling_on_a_hardware_adapter(device, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "tuning", tuning.HARDWARE)
    check(Sample((6, 70_000), F16, temperature=0.5, top_p=0.7), device)


def test_more_logits_than_a_binding(device, bindings):
    check(Sample((40, 2000), top_p=0.9), device)
    assert_cut_into_windows(bindings)


@pytest.mark.thorough
def test_the_largest_vocabulary(device):
    logits = np.full((2, 1 << 24), -40, F32)
    logits[:, [5, -7, -1]] = 1, 1.5, 1.25
    got = nk.sample(on(device, logits), on(device, [0.1, 0.9]), top_p=0.6)
    assert nk.to_numpy(got).tolist() == [(1 << 24) - 7, (1 << 24) - 1]
