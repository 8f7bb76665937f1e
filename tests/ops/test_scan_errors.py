"""Bad sequences, states and sampling options are refused before anything is written."""

import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest

import nkern as nk
from nkern import DTypeError, Sequences, ShapeError, reference
from tests.support import libraries
from tests.support.checking import F16, F32, assert_close, noise, on
from tests.support.layouts import Placed, same_rows
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.quick

SEQS = Sequences([3, 1], [2, 0])


def v7(g, seqs=SEQS, **changed):
    arrays = dict.fromkeys(["r", "k", "v", "log_decay", "a", "b"], g.heads) | {"state": g.matrices}
    return nk.time_mix_v7(**arrays | changed, seqs=seqs)


def shift(g, seqs=SEQS, **changed):
    return nk.token_shift(**{"x": g.x, "mix": g.x[0], "state": g.rows} | changed, seqs=seqs, update=True)


def v7_bwd(g, seqs=SEQS, **changed):
    arrays = dict.fromkeys(["grad", "r", "k", "v", "log_decay", "a", "b"], g.heads) | {"state": g.matrices}
    return nk.time_mix_v7_bwd(**arrays | changed, seqs=seqs)


def shift_bwd(g, **changed):
    return nk.token_shift_bwd(**{"grad": g.x, "x": g.x, "mix": g.x[0], "state": g.rows} | changed, seqs=SEQS)


def v4(g, state):
    return nk.time_mix_v4(g.x, g.x, g.x, g.x[0], g.x[0], state, seqs=SEQS)


MISTAKES = [
    (lambda g: v7(g, Sequences([3, 2])), ShapeError, "time_mix_v7: the lengths of seqs sum to 5, expected r's 4 rows"),
    (lambda g: shift(g, Sequences([3])), ShapeError, "token_shift: the lengths of seqs sum to 3, expected x's 4 rows"),
    (lambda g: v7(g, Sequences([4, 0], [0, 3])), ShapeError, "time_mix_v7: slot 3 is out of range for state of shape"),
    (lambda g: shift(g, None, x=g.x[:, None]), ShapeError, "token_shift: slot 3 is out of range for state of shape"),
    (lambda g: v7(g, [3, 1]), TypeError, "time_mix_v7: seqs is a list, expected an nkern.Sequences"),
    (lambda g: v7(g, None), ShapeError, "time_mix_v7: r has shape (4, 2, 3), expected (B, T, H, N), or (A, H, N) with"),
    (lambda g: shift(g, x=g.x[None]), ShapeError, "token_shift: x has shape (1, 4, 6), expected (A, C) with seqs"),
    (lambda g: v7(g, state=None), TypeError, "time_mix_v7: state is None, expected an array"),
    (lambda g: v7(g, state=g.matrices[0]), ShapeError, "time_mix_v7: state has shape (2, 3, 3), expected (slots, 2,"),
    (lambda g: v4(g, g.rows), ShapeError, "time_mix_v4: state has shape (3, 6), expected (slots, 3, 6)"),
    (lambda g: shift(g, state=g.rows[0, 0]), ShapeError, "token_shift: state has shape (), expected (slots, 6)"),
    (lambda g: shift(g, state=g.half), DTypeError, "token_shift: state is float16, expected float32"),
    (lambda g: shift(g, state=g.broadcast), ValueError, "token_shift: state has strides (0, 4), expected elements"),
    (lambda g: shift(g, state=g.x), ValueError, "token_shift: state overlaps x, expected separate memory"),
    (lambda g: shift(g, mix=g.rows[1]), ValueError, "token_shift: state overlaps mix, expected separate memory"),
    (lambda g: shift(g, state=g.out[1:], out=g.out), ValueError, "token_shift: out overlaps state, expected separate"),
    (lambda g: shift(g, mix=g.x[1:]), ShapeError, "token_shift: mix has shape (3, 6), expected (6,) or the shape of x"),
    (lambda g: shift(g, out=g.out.T), ShapeError, "token_shift: out has shape (6, 4), expected (4, 6)"),
    (lambda g: shift(g, x=g.ints), DTypeError, "token_shift: x is int32, expected"),
    (lambda g: v7(g, b=g.half.reshape(4, 2, 3)), DTypeError, "time_mix_v7: b is float16, expected float32 like r"),
    (lambda g: v7(g, log_decay=g.heads[0]), ShapeError, "time_mix_v7: log_decay has shape (2, 3), expected (4, 2, 3)"),
    (lambda g: v7(g, r=g.wide), ShapeError, "time_mix_v7: r has shape (4, 1, 129), expected heads of at most 128"),
    (
        lambda g: nk.time_mix_v5(*[g.heads] * 5, g.matrices, seqs=SEQS),
        ShapeError,
        "time_mix_v5: log_decay has shape (4, 2, 3), expected (2, 3)",
    ),
    (
        lambda g: nk.time_mix_v6(*[g.heads] * 5, g.matrices, seqs=SEQS),
        ShapeError,
        "time_mix_v6: first has shape (4, 2, 3), expected (2, 3)",
    ),
    (lambda g: v7(g, return_state=True, out=g.heads), TypeError, "time_mix_v7: out is an Array, expected a tuple of 2"),
    (lambda g: shift(g, return_state=True, out=(g.out, g.x)), ShapeError, "token_shift: out[1] has shape (4, 6)"),
    (lambda g: v7_bwd(g, Sequences([3, 2])), ShapeError, "time_mix_v7_bwd: the lengths of seqs sum to 5, expected"),
    (lambda g: v7_bwd(g, Sequences([4], [3])), ShapeError, "time_mix_v7_bwd: slot 3 is out of range for state"),
    (lambda g: v7_bwd(g, grad=g.heads[1:]), ShapeError, "time_mix_v7_bwd: grad has shape (3, 2, 3), expected (4, 2"),
    (lambda g: v7_bwd(g, r=g.wide), ShapeError, "time_mix_v7_bwd: r has shape (4, 1, 129), expected heads of at most"),
    (lambda g: v7_bwd(g, state=None), TypeError, "time_mix_v7_bwd: state is None, expected an array"),
    (lambda g: v7_bwd(g, grad_state=g.matrices[1:]), ShapeError, "time_mix_v7_bwd: grad_state has shape (2, 2, 3, 3)"),
    (lambda g: shift_bwd(g, grad=g.ints), DTypeError, "token_shift_bwd: grad is int32, expected"),
    (lambda g: shift_bwd(g, grad_state=g.half[1:]), DTypeError, "token_shift_bwd: grad_state is float16, expected"),
    (lambda g: shift_bwd(g, out=(g.out, g.out[0], None)), ValueError, "token_shift_bwd: out[1] overlaps out[0]"),
    (lambda g: nk.channel_mix(g.x, g.half, g.x, g.rows, seqs=SEQS), DTypeError, "channel_mix: v is float16, expected"),
    (lambda g: nk.channel_mix(g.x, g.x, g.x[1:], g.rows, seqs=SEQS), ShapeError, "channel_mix: x has shape (3, 6)"),
    (lambda g: nk.channel_mix(g.x, g.x, g.x, g.rows, seqs=SEQS, out=g.ints), DTypeError, "channel_mix: out is int32"),
    (lambda g: nk.sample(g.x, g.x[0]), ShapeError, "sample: uniform has shape (6,), expected (4,) for logits of"),
    (lambda g: nk.sample(g.x[:, :0], g.x[:, 0]), ShapeError, "sample: logits has shape (4, 0), expected 1 to"),
    (lambda g: nk.sample(g.ints, g.x[:, 0]), DTypeError, "sample: logits is int32, expected"),
    (lambda g: nk.sample(g.x, g.x[:, 0], out=g.out[:, 0]), DTypeError, "sample: out is float32, expected int32"),
    (lambda g: nk.sample(g.x, g.x[:, 0], temperature=-1), ValueError, "sample: temperature is -1, expected a finite"),
    (
        lambda g: nk.sample(g.x, g.x[:, 0], top_p=1.5),
        ValueError,
        "sample: top_p is 1.5, expected a finite number from 0 to 1",
    ),
    (lambda g: nk.sample(g.x, g.x[:, 0], top_p=np.nan), ValueError, "sample: top_p is nan, expected"),
    (lambda g: nk.sample(g.x, g.x[:, 0], top_k=0), ValueError, "sample: top_k is 0, expected an integer of at least"),
    (lambda g: nk.sample(g.x, g.x[:, 0], top_k=2.5), ValueError, "sample: top_k is 2.5, expected an integer"),
    (lambda g: nk.sample(g.x, g.x[:, 0], min_p=1.5), ValueError, "sample: min_p is 1.5, expected a finite number from"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_named_and_no_state_is_touched(device, call, error, message):
    shapes = {"x": (4, 6), "out": (4, 6), "rows": (3, 6), "heads": (4, 2, 3), "matrices": (3, 2, 3, 3)}
    placed = {name: Placed(noise(shape), device) for name, shape in shapes.items()} | {
        "wide": Placed(noise((4, 1, 129)), device),
        "half": Placed(noise((4, 6), F16), device),
        "ints": Placed(np.ones((4, 6), np.int32), device),
        "broadcast": Placed(noise((3, 6)), device, same_rows),
    }
    given = SimpleNamespace(**{name: each.array for name, each in placed.items()})
    for _ in range(2):
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            call(given)
    assert all(each.is_untouched() for each in placed.values())


@pytest.mark.parametrize(
    ("lengths", "slots", "error", "message"),
    [
        ([2, 2], [1, 1], ValueError, "slots holds 1 more than once, expected distinct slots"),
        ([2, 2], [0, -1], ValueError, "slots holds -1, expected 0 to"),
        ([5, -1], None, ValueError, "lengths holds -1, expected 0 to"),
        ([2**31 - 2, 2], None, ValueError, "lengths sum to 2147483648, expected at most"),
        ([2, 2], [0], ShapeError, "slots has 1 entries, expected 2 like lengths"),
        ([2.0, 2.0], None, DTypeError, "lengths is float64, expected integers"),
        ([[2, 2]], None, ShapeError, "lengths has shape (1, 2), expected one axis"),
        (4, None, ShapeError, "lengths has shape (), expected one axis"),
    ],
)
def test_bad_sequences_are_refused(lengths, slots, error, message):
    with pytest.raises(error, match=re.escape(f"Sequences: {message}")):
        Sequences(lengths, slots)
    seqs = Sequences([3, 1], [2, 0])
    with pytest.raises(error, match=re.escape(f"Sequences.update: {message}")):
        seqs.update(lengths, slots)
    assert (seqs.lengths, seqs.slots) == ((3, 1), (2, 0))


@pytest.mark.parametrize("lengths", [[4], [2, 3]])
def test_an_update_keeps_the_count_and_the_total(lengths):
    with pytest.raises(ShapeError, match="expected 2 that sum to 4"):
        Sequences([3, 1]).update(lengths)


@pytest.mark.parametrize("kind", [tuple, iter, np.array, nk.asarray, lambda numbers: dict.fromkeys(numbers).keys()])
def test_sequences_take_any_iterable_and_can_be_pickled(kind):
    seqs = pickle.loads(pickle.dumps(Sequences(kind([3]), range(5, 6))))
    assert (seqs.lengths, seqs.slots, len(seqs)) == ((3,), (5,), 1)


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_a_read_only_state_may_be_read_but_not_updated(library):
    x, mix, before = noise((4, 6)), noise(6), noise((3, 6), seed=1)
    state = getattr(libraries, library)("cpu").make(before)
    if library == "numpy":
        state.flags.writeable = False
    assert_close(nk.token_shift(x, mix, state, seqs=SEQS), reference.token_shift(x, mix, before, seqs=SEQS)[0])
    with pytest.raises(ValueError, match="token_shift: state is read-only"):
        nk.token_shift(x, mix, state, seqs=SEQS, update=True)
    with pytest.raises(ValueError, match="channel_mix: state is read-only"):
        nk.channel_mix(x, x, x, state, seqs=SEQS)
    assert np.array_equal(state, before)


@pytest.mark.on("cpu", "cuda")
@pytest.mark.parametrize("name", ["torch", "dlpack", "interface"])
def test_another_librarys_state_is_updated_in_place(target, device, name):
    library, values = getattr(libraries, name)(target), (noise((4, 6)), noise(6), noise((3, 6), seed=1))
    x, mix, state = map(library.make, values)
    y = nk.token_shift(x, mix, state, seqs=SEQS, update=True)
    for got, want in zip((y, state), reference.token_shift(*values, seqs=SEQS, update=True)):
        assert_close(library.read(got), want)


@pytest.mark.on(*HARDWARE)
def test_a_state_may_lie_between_the_rows_of_an_input(device):
    values = noise((4, 12))
    fused = on(device, values)
    want, want_state = reference.token_shift(values[:, :6], values[0, :6], values[:, 6:], seqs=SEQS, update=True)
    assert_close(nk.token_shift(fused[:, :6], fused[0, :6], fused[:, 6:], seqs=SEQS, update=True), want)
    assert_close(fused, np.hstack([values[:, :6], want_state]))


@pytest.mark.on("cpu", "cuda")
def test_a_state_has_the_arithmetics_dtype(device):
    for inputs, state in [(F32, "float64"), ("float64", F32)]:
        x = on(device, noise((4, 6)), inputs)
        with pytest.raises(DTypeError, match=f"state is {state}, expected {inputs}"):
            nk.token_shift(x, x, on(device, noise((3, 6)), state), seqs=SEQS)


@pytest.mark.on("webgpu", "cuda")
def test_a_state_on_another_device_is_refused(device):
    x = on(device, noise((4, 6)))
    with pytest.raises(nk.DeviceError, match=f"channel_mix: state is on cpu but r is on {device}"):
        nk.channel_mix(x, x, x, noise((3, 6)), seqs=SEQS)
