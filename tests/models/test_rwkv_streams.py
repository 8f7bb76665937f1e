"""However generation ends, each slot goes on from the last token that it returned."""

import itertools

import numpy as np
import pytest

import nkern as nk
from nkern import rwkv
from nkern.core import registry
from nkern.models import memory
from nkern.models.rwkv import layers
from tests.support.models import alone, assert_same_state, error_of, interrupted_at, prompts
from tests.support.rwkv_checkpoints import checkpoint, from_tensors, model_of, saved
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.on(*HARDWARE)

EARLIER, *PROMPTS = prompts(6, 9, 5, 7)
SLOTS = [3, 0, 1]
STEPS = 6


@pytest.fixture(autouse=True)
def _frequent_backups(monkeypatch):
    monkeypatch.setattr(memory, "BACKUP_TOKENS", 3)


def used_state(model):
    state = model.new_state(4)
    model.forward([EARLIER] * 4, state)
    return state


def by_sequence(pairs):
    return [[token for sequence, token in pairs if sequence == number] for number in range(len(PROMPTS))]


def assert_slots_follow(model, state, pairs):
    for prompt, slot, tokens in zip([*PROMPTS, []], [*SLOTS, 2], [*by_sequence(pairs), []]):
        assert_same_state(state.get(slot), alone(model, EARLIER + (prompt + tokens[:-1] if tokens else []))[1])


@pytest.mark.parametrize("version", ["7", pytest.param("4", marks=pytest.mark.thorough)])
def test_slots_follow_a_suspended_stream_which_is_not_disturbed(device, version):
    model = model_of(version, device)
    state, pairs = used_state(model), []
    for pair in model.stream(PROMPTS, STEPS, state=state, slots=SLOTS):
        pairs.append(pair)
        assert_slots_follow(model, state, pairs)
    undisturbed = used_state(model)
    assert by_sequence(pairs) == model.generate(PROMPTS, STEPS, state=undisturbed, slots=SLOTS)
    assert all(np.array_equal(state.get(slot), undisturbed.get(slot)) for slot in SLOTS)


@pytest.mark.parametrize(
    ("target", "ending", "taken"),
    [
        *itertools.product(["cpu"], ["suspended", "closed", "thrown into", "collected"], [0, 1, 5, 6, 10]),
        *itertools.product(["webgpu", "cuda"], ["suspended"], [1, 5]),
    ],
)
def test_every_slot_goes_on_after_a_stream_is_broken_off(device, ending, taken):
    model = model_of("7", device)
    state = used_state(model)
    stream = model.stream(PROMPTS, STEPS, state=state, slots=SLOTS)
    first = by_sequence(list(itertools.islice(stream, taken)))
    if ending == "closed":
        stream.close()
    elif ending == "thrown into":
        with pytest.raises(KeyError):
            stream.throw(KeyError)
    elif ending == "collected":
        del stream
    state.copy(SLOTS[2], 2)
    fed = [tokens[-1:] or prompt for tokens, prompt in zip(first, PROMPTS)]
    rest = model.generate(fed, 3, state=state, slots=SLOTS)
    for prompt, start, end in zip(PROMPTS, first, rest):
        logits, _ = alone(model, EARLIER + prompt + start + end[:-1])
        assert start + end == logits[len(EARLIER + prompt) - 1 :].argmax(1).tolist()
    assert error_of(model.forward(fed[2:], state, [2])[0], logits[-3]) < 1e-4


@pytest.mark.on("cpu")
@pytest.mark.parametrize("taken", [2, 3])
def test_a_stream_does_not_go_on_in_a_slot_that_another_call_has_written(device, taken):
    model = model_of("7", device)
    state = used_state(model)
    stream = model.stream(PROMPTS, STEPS, state=state, slots=SLOTS)
    pairs = list(itertools.islice(stream, taken))
    state.reset(SLOTS[2])
    model.forward([EARLIER], state, SLOTS[2:])
    with pytest.raises(RuntimeError, match="stream: another call has written to slot 1"):
        next(stream)
    assert_slots_follow(model, state, pairs[:2])


@pytest.mark.on("cpu")
@pytest.mark.filterwarnings("error")  # An interrupt that Python swallowed would end the search early.
@pytest.mark.parametrize("call", ["stream", "generate"])
def test_ctrl_c_at_any_moment(device, call, request):
    model = model_of("7", device)
    state, reached = used_state(model), set()
    earlier = state.get(0)
    for moment in itertools.count(0, 1 if request.config.getoption("thorough") else 11):
        pairs = []
        for slot in SLOTS:
            state.set(slot, earlier)
        try:
            with interrupted_at(moment):
                pairs.extend(getattr(model, call)(PROMPTS, STEPS, state=state, slots=SLOTS))
            break
        except KeyboardInterrupt:
            reached.add(len(pairs))
            assert_slots_follow(model, state, pairs)
    assert moment > 200 and len(reached) >= (STEPS if call == "stream" else 1)


@pytest.mark.on("cpu")
def test_a_slot_that_an_interrupted_forward_left_half_written_is_refused_until_it_is_set(device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = model_of("7", device)
    state = used_state(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(layers.ChannelMix, "add_to", interrupt)
        model.forward(PROMPTS[:1], state, [1])
    for call in (state.get, lambda slot: model.generate([[1]], state=state, slots=[slot])):
        with pytest.raises(RuntimeError, match="slot 1 was left half written"):
            call(1)
    state.copy(0, 1)
    assert_slots_follow(model, state, [])


def spoiled(version, name, value, place=-1):
    tensor = checkpoint(version)[name].copy()
    tensor[np.unravel_index(place % tensor.size, tensor.shape)] = value
    return checkpoint(version) | {name: tensor}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("name", "value"), [("head.weight", np.nan), ("head.weight", -np.inf), ("blocks.1.ffn.key.weight", np.nan)]
)
def test_one_weight_that_is_not_finite_is_an_error(device, name, value, temperature):
    model = from_tensors(spoiled("7", name, value), device)
    state = model.new_state(3)
    with pytest.raises(FloatingPointError, match=r"generate: .* Probably a weight in the checkpoint is NaN"):
        model.generate(PROMPTS, temperature=temperature, state=state)
    assert not state.get(0).any()


@pytest.mark.parametrize("version", ["4", "5.2", "6", "7"])
@pytest.mark.parametrize("target", ["cpu", *(pytest.param(each, marks=pytest.mark.thorough) for each in HARDWARE[1:])])
def test_no_op_hides_a_nan_weight(device, version):
    for name in (name for name in checkpoint(version) if name.startswith(("blocks.2.", "ln_out."))):
        with pytest.raises(FloatingPointError):
            from_tensors(spoiled(version, name, np.nan), device).generate(PROMPTS, 1)
            pytest.fail(name)


def test_logits_that_turn_nan_later_end_a_stream_with_its_slots_sound(device):
    sound = model_of("7", device)
    drawn = sound.generate(PROMPTS, 3, state=used_state(sound), slots=SLOTS)
    assert drawn[1][2] not in itertools.chain(EARLIER, *PROMPTS, drawn[0], drawn[1][:2], drawn[2])
    model = from_tensors(spoiled("7", "emb.weight", np.nan, 64 * drawn[1][2]), device)
    state, pairs = used_state(model), []
    with pytest.raises(FloatingPointError, match="stream: the logits of prompt 1 are NaN"):
        pairs.extend(model.stream(PROMPTS, STEPS, state=state, slots=SLOTS))
    assert by_sequence(pairs) == drawn
    assert_slots_follow(model, state, pairs)


@pytest.mark.parametrize("target", ["webgpu", "cuda", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_an_overflow_of_float16_names_the_dtypes_to_use(device):
    name = "blocks.1.ffn.key.weight"
    tensors = checkpoint("7") | {name: 1000 * checkpoint("7")[name]}
    with pytest.raises(FloatingPointError, match="float16 overflowed: load the model with dtype bfloat16 or float32"):
        from_tensors(tensors, device, "float16").generate(PROMPTS)
    assert any(from_tensors(tensors, device, "float32").generate(PROMPTS, 2)[0])


def test_a_step_downloads_once_and_not_the_logits(device, monkeypatch):
    model, sizes, download = model_of("7", device), [], (target := registry.resolve(device)).download
    monkeypatch.setattr(target, "download", lambda address, host: sizes.append(host.size) or download(address, host))
    assert len(list(model.stream(PROMPTS, STEPS, temperature=1, state=used_state(model)))) == 3 * STEPS
    assert len(sizes) == STEPS and max(sizes) < 64


def test_a_model_and_a_state_made_inside_a_capture_are_ready_at_once(device, tmp_path):
    path = saved(checkpoint("4"), tmp_path / "model.safetensors")
    with nk.capture(device) as graph:
        model = rwkv.load(path, device=device)
        state = model.new_state(1)
    logits, after = alone(model_of("4", device), EARLIER)
    assert error_of(model.forward([EARLIER], state, all_logits=True), logits) < 1e-4
    graph.replay()
    assert_same_state(state.get(0), after)


def test_other_calls_inside_a_capture_are_refused(device):
    model = model_of("7", device)
    state = used_state(model)
    earlier, begun = state.get(0), model.stream(PROMPTS, state=state, slots=SLOTS)
    waiting, pairs = model.stream([[1]], state=state, slots=[2]), list(itertools.islice(begun, 3))
    calls = [lambda call=call: call([[1, 2]], state=state) for call in (model.forward, model.generate, model.stream)]
    calls += [state.reset, lambda: state.copy(0, 1), lambda: state.get(0), lambda: state.set(0, earlier)]
    with nk.capture(device) as graph:
        for call in [*calls, begun.__next__, waiting.__next__]:
            with pytest.raises(RuntimeError, match=r"cannot be recorded, expected a call outside nkern\.capture"):
                call()
    graph.replay()
    assert_slots_follow(model, state, pairs)
