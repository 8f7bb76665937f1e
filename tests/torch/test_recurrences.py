"""The recurrences under autograd and torch.compile, with a state in place and with one that is returned."""

from functools import partial

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families.recurrence import V4, V5, V6, V7, usual
from tests.support.autograd import BACKENDS, assert_same_gradients, compiled, gradients, leaves
from tests.support.checking import F64, as_tuple, assert_close
from tests.support.torch_twins import torch

pytestmark = pytest.mark.on("cpu", "cuda")


@pytest.mark.parametrize(
    ("op", "backend"),
    [
        *((op, None) for op in ("token_shift", V4, V5, V7)),
        (V7, "aot_eager_decomp_partition"),
        pytest.param(V7, "inductor", marks=pytest.mark.thorough),
    ],
)
def test_a_state_in_place_is_updated_and_the_other_arrays_have_gradients(device, op, backend):
    case = usual(op, return_state=True)
    ours, theirs = leaves(case, device), leaves(case, "cpu", F64)
    options, (before, state) = (
        case.options | {"return_state": False},
        (each.pop("state").detach() for each in (theirs, ours)),
    )
    found = gradients(compiled(lambda **given: getattr(nk, op)(**given, state=state, **options), backend), ours, {})
    for name, want in gradients(case.twin(), theirs | {"state": before}, case.options, slice(1)).items():
        assert_close(found[name], want.numpy(), name)
    assert not state.requires_grad
    case.assert_state(state.cpu().numpy(), case.expected(case.inputs())[1], case.inputs()["state"])


def test_a_shift_may_read_a_state_that_a_later_one_updates(device):
    case = usual("token_shift", return_state=True)
    seqs = case.sequences()

    def twice(x, mix, state):
        state = state.detach().clone()
        return nk.token_shift(x, mix, state, seqs=seqs), nk.token_shift(x, mix, state, seqs=seqs, update=True)

    ours = gradients(twice, leaves(case, device), {}, slice(1))
    theirs = gradients(case.twin(), leaves(case, "cpu", F64), case.options, slice(1))
    for name in ("x", "mix"):
        assert_close(ours[name], theirs[name].numpy(), name)


@pytest.mark.parametrize("op", ["token_shift", V4, V5, V6, V7])
def test_a_state_in_place_may_not_require_grad(device, op):
    case = usual(op, return_state=True)
    arrays = leaves(case, device)
    before = arrays["state"].requires_grad_().detach().clone()
    with pytest.raises(RuntimeError, match=f"^{op}: state requires grad.*return_state"):
        getattr(nk, op)(**arrays, **case.options | {"return_state": False})
    assert torch.equal(arrays["state"], before)


def test_a_state_that_a_shift_only_reads_may_require_grad(device):
    case = usual("token_shift", return_state=True)
    ours = gradients(nk.token_shift, leaves(case, device), {"seqs": case.sequences()})
    for name, want in gradients(case.twin(), leaves(case, "cpu", F64), case.options, slice(1)).items():
        assert_close(ours[name], want.numpy(), name)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_takes_only_a_state_that_is_returned(device, reentrant):
    from torch.utils.checkpoint import checkpoint

    case = usual("token_shift", return_state=True)
    x, mix, state = leaves(case, device).values()

    def shifted(**options):
        shift = partial(nk.token_shift, state=state.detach(), seqs=case.sequences(), **options)
        return as_tuple(checkpoint(shift, x, mix, use_reentrant=reentrant))[0]

    shifted(return_state=True).sum().backward()
    inputs = case.inputs()
    assert_close(mix.grad, reference.token_shift_bwd(np.ones(case.shape), **inputs, seqs=case.sequences())[1])
    with pytest.raises(RuntimeError, match="token_shift: state would be updated in place a second time"):
        shifted(update=True).sum().backward()


def test_version_4s_state_has_no_gradient(device):
    case = usual(V4, return_state=True)
    arrays = leaves(case, device)
    y, new_state = nk.time_mix_v4(**arrays, **case.options)
    assert y.requires_grad and not new_state.requires_grad
    with pytest.raises(RuntimeError, match="it has no gradient"):
        nk.time_mix_v4(**arrays | {"state": new_state.requires_grad_()}, **case.options)


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)], ids=["y", "new_state"])
def test_one_result_of_two_is_used(device, used):
    case = usual(V7, return_state=True)
    ours = gradients(nk.time_mix_v7, leaves(case, device), case.options, used)
    for name, want in gradients(case.twin(), leaves(case, "cpu", F64), case.options, used).items():
        assert_close(ours[name], np.zeros(case.shape) if want is None else want.numpy(), name)


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_a_sequence_in_pieces_has_the_gradients_of_the_whole(device, backend):
    case, pieces = usual(V7, [50], slots=[1], return_state=True), [nk.Sequences([size], [1]) for size in (13, 37)]

    def in_pieces(state, **given):
        first, second = zip(*(given[name].split([13, 37]) for name in ("r", "k", "v", "log_decay", "a", "b")))
        early, state = nk.time_mix_v7(*first, state, seqs=pieces[0], return_state=True)
        late, state = nk.time_mix_v7(*second, state, seqs=pieces[1], return_state=True)
        return torch.cat([early, late]), state

    assert_same_gradients(case, device, compiled(in_pieces, backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_graph_sees_new_sequences(device, backend):
    case, shift = usual("token_shift", [2, 3]), compiled(nk.token_shift, backend)
    seqs, (x, mix, state) = case.sequences(), leaves(case, device).values()
    for lengths, slots in [([2, 3], [0, 1]), ([4, 1], [3, 0])]:
        seqs.update(lengths, slots)
        want = reference.token_shift(*(each.cpu().numpy() for each in (x, mix, state)), seqs=seqs, update=True)
        assert_close(shift(x, mix, state, seqs=seqs, update=True), want[0])
        assert_close(state, want[1])


def test_sequences_that_change_before_the_backward_pass_are_noticed(device):
    case = usual("token_shift", [2, 3])
    seqs, (x, mix, state) = case.sequences(), leaves(case, device).values()
    y = nk.token_shift(x.requires_grad_(), mix, state, seqs=seqs)
    seqs.update([4, 1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("length", [30, 300])
def test_only_the_inputs_are_kept_for_the_backward_pass(device, length):
    case, kept = usual(V7, [length], return_state=True), []
    arrays = leaves(case, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x), lambda x: x):
        nk.time_mix_v7(**arrays, **case.options)
    assert [x.data_ptr() for x in kept if x.is_floating_point()] == [x.data_ptr() for x in arrays.values()]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"seqs": nk.Sequences([4, 2])}, nk.ShapeError, "the lengths of seqs sum to 6, expected r's 5 rows"),
        ({"seqs": nk.Sequences([5], [9])}, nk.ShapeError, "slot 9 is out of range for state of shape"),
        ({"state": lambda state: state.half()}, nk.DTypeError, "state is float16, expected float32"),
        ({"state": lambda state: state[:1].expand_as(state)}, ValueError, "state has strides"),
        ({"k": lambda k: nk.asarray(k.detach())}, TypeError, "k is an Array, expected a tensor"),
    ],
)
def test_bad_input_is_refused_as_without_autograd(device, changes, error, message):
    case = usual(V7, [2, 3])
    given = leaves(case, device) | case.options
    given |= {name: change(given[name]) if callable(change) else change for name, change in changes.items()}
    before, _ = given["state"].clone(), given["r"].requires_grad_()
    with pytest.raises(error, match=f"^time_mix_v7: {message}"):
        nk.time_mix_v7(**given)
    assert torch.equal(given["state"], before)
