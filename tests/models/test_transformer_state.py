"""A transformer's paged cache, and generation from it."""

import collections
import gc
import itertools
import weakref

import numpy as np
import pytest

import nkern as nk
from nkern.models.transformer import layers, pages
from tests.support import children
from tests.support.models import alone, assert_same_state, error_of, interrupted_at, prompts
from tests.support.targets import HARDWARE
from tests.support.transformers_models import (
    CONTEXT,
    folder_of,
    from_tensors,
    model_of,
    peer_logits,
    settings_of,
    tensors_of,
)

pytestmark = pytest.mark.on(*HARDWARE)

PROMPTS = prompts(61, 20, 126)
(TEXT,) = prompts(CONTEXT, seed=1)


def pages_in_use(state):
    return len(set(state._memory._pages.table.ravel()) - {0})


def test_a_batch_of_different_lengths_writes_the_likeliest_tokens(device, monkeypatch):
    """On the way its pools grow and its table widens, under a graph that has been recorded."""
    monkeypatch.setattr(pages, "_FIRST_TOKENS", 128)
    model = from_tensors(settings_of("mistral"), tensors_of("mistral"), device)
    state = model.new_state(3)
    first = model.generate(PROMPTS, 70, state=state)
    rest = model.generate([tokens[-1:] for tokens in first], 4, state=state)
    for prompt, start, end in zip(PROMPTS, first, rest):
        logits = peer_logits("mistral", prompt + start + end)[len(prompt) - 1 : -1]
        assert len(start + end) == 74 and len(set(start)) > 5
        assert (logits.max(1) - logits[range(74), start + end]).max() < 1e-4


def test_sequences_finish_one_by_one(device):
    model, batch = model_of("mistral", device), [*PROMPTS, TEXT[:30]]
    free = model.generate(batch, 12)
    stops = {tokens[2 + 2 * number] for number, tokens in enumerate(free[:3])}
    wanted = [tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), 12)] for tokens in free]
    assert len(set(map(len, wanted))) > 2
    state = model.new_state(4)
    assert model.generate(batch, 12, stop_tokens=stops, state=state) == wanted
    for slot, (prompt, tokens) in enumerate(zip(batch, wanted)):
        assert_same_state(state.get(slot), alone(model, prompt + tokens[:-1])[1])


def test_copies_share_full_pages_and_outlive_their_source(device):
    model = model_of("llama", device)
    state, want = model.new_state(4), peer_logits("llama", TEXT[:200])[-1]
    model.forward([TEXT[:150]], state)
    state.copy(0, 1)
    state.copy(1, 1)
    assert pages_in_use(state) == 4
    state.set(3, state.get(0))
    state.reset(0)
    assert pages_in_use(state) == 6 and state.get(0).shape == (2, 2, 0, 2, 16)
    state.set(2, state.get(0))
    model.forward([TEXT[300:]], state)  # Takes whatever pages are free.
    got = model.forward([TEXT[150:200], TEXT[:200], TEXT[150:200]], state, [1, 2, 3])
    assert error_of(got, np.stack([want] * 3)) < 1e-4
    with pytest.raises(nk.ShapeError, match=r"State\.set: saved has shape .* expected \(2, 2, tokens, 2, 16\)"):
        state.set(0, state.get(1)[:1])


def test_a_saved_slot_suits_another_device(device):
    state = (model := model_of("gemma3", device)).new_state()
    state.set(0, alone(model_of("gemma3"), TEXT[:70])[1])
    assert error_of(model.forward([TEXT[70:100]], state), peer_logits("gemma3", TEXT[:100])[-1:]) < 1e-4


def test_slots_follow_a_suspended_stream_which_is_not_disturbed(device):
    model, found = model_of("llama", device), [[], [], []]
    state = model.new_state(4)
    for sequence, token in model.stream(PROMPTS, 5, state=state):
        found[sequence].append(token)
        state.copy(2, 3)  # That slot is ahead, and at times just into a new page.
        model.forward([TEXT[:20]], state, [3])
        read = PROMPTS[2] + found[2][:-1] if found[2] else []
        assert_same_state(state.get(3), alone(model, read + TEXT[:20])[1])
    assert found == model.generate(PROMPTS, 5)


@pytest.mark.on("cpu")
@pytest.mark.filterwarnings("error")
def test_ctrl_c_at_any_moment(device, request):
    model = model_of("llama")
    drawn = model.generate(PROMPTS, 5)
    whole = [alone(model, prompt + tokens)[1] for prompt, tokens in zip(PROMPTS, drawn)]
    for moment in itertools.count(0, 1 if request.config.getoption("thorough") else 23):
        state, pairs = model.new_state(3), []
        try:
            with interrupted_at(moment):
                pairs.extend(model.stream(PROMPTS, 5, state=state))
            break
        except KeyboardInterrupt:
            counts = collections.Counter(sequence for sequence, _ in pairs)
            read = [len(prompt) + counts[slot] - 1 if counts[slot] else 0 for slot, prompt in enumerate(PROMPTS)]
            model.forward([[(PROMPTS[slot] + drawn[slot])[read[slot]]] for slot in range(3)], state)
            for slot in range(3):
                assert_same_state(state.get(slot), whole[slot][:, :, : read[slot] + 1])
    assert moment > 200


@pytest.mark.on("cpu")
def test_an_interrupted_forward_leaves_its_slot_as_it_was(device, monkeypatch):
    state = (model := model_of("llama")).new_state()
    model.forward([TEXT[:50]], state)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(layers, "_add_to", lambda *_: 1 / 0)
        model.forward([TEXT[100:200]], state)
    assert error_of(model.forward([TEXT[50:100]], state), peer_logits("llama", TEXT[:100])[-1:]) < 1e-4


@pytest.mark.on("cpu")
def test_the_context_is_a_limit(device):
    model = model_of("llama")
    state = model.new_state(2)
    model.forward([TEXT[:20], TEXT[:-25]], state)
    before = state.get(0), state.get(1)
    for call in (model.forward, model.generate, model.stream):
        with pytest.raises(ValueError, match=r"prompts\[1\] has 26 tokens, expected at most the 25 .* context of 700"):
            call([TEXT[:26]] * 2, state=state)
    assert all(map(np.array_equal, before, map(state.get, range(2))))
    assert list(map(len, model.generate([TEXT[:22]] * 2, 9, state=state))) == [9, 4]
    assert state.get(1).shape[2] == model.context_length == CONTEXT
    with pytest.raises(ValueError, match="expected at most the 0"):
        model.forward([[1]], state, [1])


@pytest.mark.parametrize("spared", [0, 3], ids=["no pool grows", "some do"])
def test_out_of_memory_leaves_every_slot_usable(device, monkeypatch, spared):
    model, empty, left = model_of("llama", device), pages.Pages._empty, itertools.count(spared, -1)

    def limited(self, count):
        if count > 6 and next(left) <= 0:
            raise MemoryError("full")
        return empty(self, count)

    monkeypatch.setattr(pages.Pages, "_empty", limited)
    state = model.new_state(3)
    model.forward([TEXT[:60], TEXT[:126]], state)  # Three pages of the five that there can be.
    before = state.get(0), state.get(1)
    for call in (
        lambda: model.forward([TEXT[:300]], state, [1]),
        lambda: model.generate([[1], [1]], 80, state=state),
        lambda: state.set(0, np.zeros((2, 2, 300, 2, 16))),
    ):
        with pytest.raises(MemoryError, match="there is no room for a cache of"):
            call()
        assert all(map(np.array_equal, before, map(state.get, range(2))))
    want = peer_logits("llama", TEXT[:128])
    assert error_of(model.forward([TEXT[:100]], state, [2]), want[99:100]) < 1e-4
    assert error_of(model.forward([TEXT[60:61], TEXT[126:127]], state), want[[60, 126]]) < 1e-4


def test_a_state_is_freed_without_the_collector(device):
    state = (model := model_of("llama", device)).new_state()
    model.generate(PROMPTS[:1], 2, state=state)
    pool = weakref.ref(state._memory._pages.pools[0][0])
    gc.disable()
    try:
        del state
        assert pool() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("presence", "frequency"), [(0.7, 0), (-1.5, 0.6)])
def test_penalties_lower_the_tokens_that_each_sequence_has_drawn(device, presence, frequency):
    model, options = model_of("llama", device), {"presence_penalty": presence, "frequency_penalty": frequency}
    stop = model.generate(PROMPTS, 6, **options)[0][-1]
    drawn = model.generate(PROMPTS, 30, stop_tokens=[stop], **options)
    assert drawn != model.generate(PROMPTS, 30, stop_tokens=[stop]) and len(drawn[0]) < max(map(len, drawn))
    for prompt, tokens in zip(PROMPTS, drawn):
        for i, row in enumerate(peer_logits("llama", prompt + tokens)[len(prompt) - 1 : -1]):
            times = np.bincount(tokens[:i], minlength=len(row))
            row = row - presence * (times > 0) - frequency * times
            assert row.max() - row[tokens[i]] < 1e-4


@pytest.mark.on("cpu")
def test_top_k_and_min_p_reach_the_sampler(device):
    model = model_of("llama")
    for cut in ({"top_k": 1}, {"min_p": 1}):
        assert model.generate(PROMPTS, 8, temperature=3, **cut) == model.generate(PROMPTS, 8)
    for name, value in [("top_k", 0), ("min_p", 2), ("presence_penalty", np.inf), ("frequency_penalty", "1")]:
        with pytest.raises(ValueError, match=f"stream: {name} is {value!r}, expected"):
            model.stream(PROMPTS, **{name: value})


def compilations_after_the_first_token(device, folder):
    import collections
    import sys

    from nkern import models
    from tests.support.models import prompts

    compilers, seen = {"_entry", "machine_code", "create_shader_module"}, []
    options = {"temperature": 1, "top_k": 200, "frequency_penalty": 0.1, "seed": 0, "stop_tokens": [1]}
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code.co_name in compilers and seen.append(1))
    pairs = models.load(folder, device=device).stream(prompts(21, 5, 14, 60, 30), 600, **options)
    next(pairs)
    before = len(seen)
    lengths = collections.Counter(sequence for sequence, _ in pairs)
    sys.setprofile(None)
    return before, len(seen) - before, sorted(lengths.values())


@pytest.mark.parametrize("target", ["cuda", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("cpu", "webgpu"))])
def test_nothing_compiles_after_the_first_token(device, tmp_path):
    """In a new process, while the cache grows and the batch shrinks."""
    before, after, lengths = children.run(compilations_after_the_first_token, device, str(folder_of(tmp_path)))
    assert before > 10 and after == 0
    assert len(set(lengths)) > 3 and lengths[-1] > 200
