"""Slots, chunks and generation."""

import gc
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest

import nkern as nk
from nkern.models.network import Network
from tests.support import DATA
from tests.support.models import VOCABULARY, alone, assert_same_state, error_of, prompts
from tests.support.rwkv_checkpoints import model_of
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.on(*HARDWARE)

PROMPTS = prompts(21, 5, 14)
VERSIONS = ["4", "7", *(pytest.param(version, marks=pytest.mark.thorough) for version in ("5.2", "6"))]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("chunk", [13, 21])
def test_long_prompts_go_through_in_chunks(device, version, chunk, monkeypatch):
    model = model_of(version, device)
    whole = nk.to_numpy(model.forward(PROMPTS, all_logits=True))
    monkeypatch.setattr(Network, "chunk_tokens", chunk)
    with nk.profile() as profile:
        assert error_of(model.forward([PROMPTS[0], [], *PROMPTS[1:]], all_logits=True), whole) < 1e-4
    assert sum(event.name.startswith("time_mix") for event in profile.events) == 3 * -(-len(whole) // chunk)
    assert error_of(model.forward(PROMPTS), whole[[20, 25, 39]]) < 1e-4


@pytest.mark.parametrize("version", VERSIONS)
def test_slots_are_reset_copied_and_restored(device, version):
    model = model_of(version, device)
    state, (first, second, _) = model.new_state(4), PROMPTS
    fresh = state.get(0)
    model.forward([first[:11], second], state, [2, 0])
    saved, other = state.get(2), state.get(0)
    assert np.array_equal(state.get(1), fresh)
    state.copy(2, 1)
    state.set(3, saved)
    state.reset([2])
    assert np.array_equal(state.get(2), fresh)
    logits, after = alone(model, first)
    assert error_of(model.forward([first[11:], first, first[11:]], state, [3, 2, 1]), logits[[-1] * 3]) < 1e-4
    assert np.array_equal(state.get(0), other)
    assert_same_state(state.get(3), after)
    assert not np.array_equal(saved, state.get(2)), "get returned a view"
    state.reset()
    assert np.array_equal(state.get(3), fresh)


@pytest.mark.on("cpu")
@pytest.mark.parametrize("version", ["4", "6", "7"])
def test_a_state_saved_by_the_first_release_goes_on(device, version):
    """Each has read 11 tokens of the first prompt."""
    model = model_of(version, device)
    state = model.new_state(1)
    with np.load(DATA / "rwkv-states.npz") as stored:
        state.set(0, stored[version])
    assert error_of(model.forward([PROMPTS[0][11:]], state), model.forward(PROMPTS[:1])) < 1e-4


@pytest.mark.parametrize("version", VERSIONS)
def test_greedy_tokens_are_the_likeliest_and_can_be_continued(device, version):
    model = model_of(version, device)
    state = model.new_state(3)
    first = model.generate(PROMPTS, 5, state=state)
    rest = model.generate([tokens[-1:] for tokens in first], 4, state=state)
    for prompt, start, end in zip(PROMPTS, first, rest):
        logits, _ = alone(model, prompt + start + end)
        assert start + end == logits[len(prompt) - 1 : -1].argmax(1).tolist()
        assert len(start + end) == 9


@pytest.mark.parametrize("version", VERSIONS)
def test_a_finished_sequence_leaves_its_state_and_hands_on_its_slot(device, version):
    model, batch, slots = model_of(version, device), prompts(9, 7, 12, 6, 10, 8, 5, 11), [8, 0, 3, 7, 1, 5, 2, 6]
    free = model.generate(batch, 12)
    stops = {tokens[2 + number] for number, tokens in enumerate(free[:6])}
    wanted = [tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), 12)] for tokens in free]
    assert len(set(map(len, wanted))) > 3

    state, found, newcomers = model.new_state(9), [[] for _ in batch], {}
    for sequence, token in model.stream(batch, 12, stop_tokens=stops, state=state, slots=slots):
        found[sequence].append(token)
        if token in stops:
            slot = slots[sequence]
            assert_same_state(state.get(slot), alone(model, batch[sequence] + found[sequence][:-1])[1])
            state.reset(slot)
            model.generate([PROMPTS[1]], 2, state=state, slots=[slot])
            newcomers[slot] = state.get(slot)
    assert found == wanted
    for slot, left in newcomers.items():
        assert np.array_equal(state.get(slot), left)
    assert np.array_equal(state.get(4), model.new_state(1).get(0))


def test_a_seed_fixes_each_sequences_draws(device):
    model = model_of("7", device)
    drawn = model.generate([PROMPTS[0]] * 3, 12, temperature=1, seed=5)
    assert len({tuple(tokens) for tokens in drawn}) == 3
    assert model.generate([PROMPTS[0]] * 2, 12, temperature=1, seed=5) == drawn[:2]
    assert model.generate([PROMPTS[0]] * 2, 12, temperature=1, seed=6) != drawn[:2]
    assert model.generate(PROMPTS, 12, temperature=1, top_p=1e-6) == model.generate(PROMPTS, 12)


@pytest.mark.on("cpu")
def test_draws_follow_the_models_chances(device):
    model = model_of("7", device)
    chances = np.exp(alone(model, [3, 4])[0][-1] / 0.3)
    drawn = np.ravel(model.generate([[3, 4]] * 2000, 1, temperature=0.3, seed=0))
    assert np.abs(np.bincount(drawn, minlength=VOCABULARY) / 2000 - chances / chances.sum()).max() < 0.04


@pytest.mark.parametrize("target", ["cpu", "cuda", pytest.param("webgpu", marks=pytest.mark.thorough)])
def test_decoding_records_once_and_memory_stays_flat(device, monkeypatch):
    captures, capture = [], nk.capture
    monkeypatch.setattr(nk, "capture", lambda device: captures.append(device) or capture(device))
    pairs = model_of("7", device).stream([PROMPTS[0]], 400, temperature=1, seed=0)

    def held_after(steps):
        assert sum(1 for _ in itertools.islice(pairs, steps)) == steps
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(20)
    tracemalloc.start()
    try:
        before = held_after(80)
        assert held_after(300) - before < 300 * 64
    finally:
        tracemalloc.stop()
    assert captures == [device] * 3  # The step, and the draws from its logits and from the prompt's.


def test_nothing_to_do(device):
    model = model_of("7", device)
    assert model.forward([]).shape == model.forward([[]], all_logits=True).shape == (0, VOCABULARY)
    assert model.generate([]) == []
    state = model.new_state(3)
    assert model.generate(PROMPTS, 0, state=state) == [[], [], []]
    assert list(model.stream(PROMPTS, 0, state=state)) == []
    assert_same_state(state.get(1), alone(model, 2 * PROMPTS[1])[1])


REFUSALS = [
    ({"prompts": [[1], [2, 256]]}, ValueError, r"prompts\[1\] holds token 256, expected 0 to 255"),
    ({"prompts": [[1], [-1]]}, ValueError, "holds token -1"),
    ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
    ({"prompts": [1, 2]}, TypeError, r"prompts\[0\] is an int, expected a list"),
    ({"prompts": "text"}, TypeError, "prompts is a str"),
    ({"prompts": [[1.0]]}, TypeError, "holds a float"),
    ({"prompts": [[1]] * 3}, nk.ShapeError, "3 entries, expected at most the state's 2 slots"),
    ({"slots": [0, 2]}, ValueError, "names slot 2"),
    ({"slots": [1, 1]}, ValueError, "1 more than once"),
    ({"slots": [1]}, nk.ShapeError, "slots has 1 entries, expected 2"),
    ({"state": np.zeros(3)}, TypeError, "expected a State"),
    ({"temperature": -1}, ValueError, "temperature is -1"),
    ({"temperature": np.nan}, ValueError, "temperature is nan"),
    ({"top_p": 1.5}, ValueError, "top_p is 1.5"),
    ({"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
    ({"seed": 0.5}, ValueError, "seed is 0.5"),
    ({"stop_tokens": [300]}, ValueError, "stop_tokens holds token 300"),
]


@pytest.mark.on("cpu")
@pytest.mark.parametrize(("changes", "error", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_bad_arguments_are_refused_before_the_state_is_touched(device, changes, error, message):
    model = model_of("7", device)
    state = model.new_state(2)
    calls = [model.generate, model.stream] + [model.forward] * (set(changes) <= {"prompts", "slots", "state"})
    for call in calls:
        with pytest.raises(error, match=f"{call.__name__}: .*{message}"):
            call(**{"prompts": [[1], [2]], "state": state} | changes)
    assert not state.get(0).any()


@pytest.mark.on("cpu")
def test_a_state_refuses_what_is_not_its_own(device):
    state, other = model_of("7", device).new_state(2), model_of("4", device)
    with pytest.raises(ValueError, match="another model's"):
        other.forward([[1]], state)
    with pytest.raises(nk.ShapeError, match=r"State\.set: saved has shape"):
        state.set(0, other.new_state(1).get(0))
    for call in (state.get, state.reset, lambda slot: state.copy(0, slot)):
        with pytest.raises(ValueError, match="names slot 2"):
            call(2)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(state)
