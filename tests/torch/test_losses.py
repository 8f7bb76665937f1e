"""The losses under autograd, beyond the listed cases."""

import pytest

import nkern as nk
from nkern import reference
from nkern.core import registry
from tests.families.loss import Loss
from tests.support.autograd import assert_same_gradients, leaves
from tests.support.checking import BF16, F16, A, assert_close, assert_reads
from tests.support.torch_twins import torch

pytestmark = pytest.mark.on("cpu", "cuda")

HEAD = Loss("linear_cross_entropy", (3, 200), classes=200, bias=A())


def test_backward_twice_leaves_the_logits(device):
    logits = torch.zeros(1, 2, device=device, requires_grad=True)
    loss = nk.cross_entropy(logits, torch.tensor([0], device=device))
    loss *= 2
    for _ in range(2):
        assert_reads(torch.autograd.grad(loss, logits, retain_graph=True)[0], [[-1, 1]])
    assert not logits.any()


def test_backward_twice_through_a_linear_layer(device):
    arrays, values = leaves(HEAD, device), HEAD.inputs()
    loss = nk.linear_cross_entropy(**arrays)
    assert_close(loss.detach(), reference.linear_cross_entropy(**values))
    loss *= 3
    for _ in range(2):
        found = torch.autograd.grad(loss, [arrays[name] for name in ("x", "weight", "bias")], retain_graph=True)
        for gradient, want in zip(found, reference.linear_cross_entropy_bwd(3, **values)):
            assert_close(gradient, want)


@pytest.mark.parametrize(("frozen", "expected"), [("", 3), ("weight", 2), ("x", 2), ("x weight", 1)])
def test_it_multiplies_as_often_as_the_unfused_layer(device, monkeypatch, frozen, expected, new_programs):
    launcher, products = registry.resolve(device).launcher("matmul"), []
    prepare = launcher.prepare
    monkeypatch.setattr(launcher, "prepare", lambda plan, task: products.append(task) or prepare(plan, task))
    arrays = {name: x.detach() if name in frozen.split() else x for name, x in leaves(HEAD, device).items()}
    nk.linear_cross_entropy(**arrays).backward()
    assert len(products) == expected
    for name, want in zip(("x", "weight", "bias"), reference.linear_cross_entropy_bwd(1, **HEAD.inputs())):
        if name not in frozen.split():
            assert_close(arrays[name].grad, want)


def test_a_tied_weight_over_many_chunks(device, short_chunks):
    case = Loss("linear_cross_entropy", (50, 200), classes=200)
    ours, theirs = leaves(case, device), leaves(case, "cpu", "float64")
    for function, arrays in ((nk.linear_cross_entropy, ours), (case.twin(), theirs)):
        function(**arrays | {"x": arrays["x"] + arrays["weight"][:50]}).backward()
    assert_close(ours["weight"].grad, theirs["weight"].grad.numpy())


def test_no_gradient_where_every_label_is_ignored(device):
    arrays = leaves(HEAD, device) | {"target": torch.full((3,), -100, device=device)}
    loss = nk.linear_cross_entropy(**arrays)
    loss.backward()
    assert loss.isnan()
    assert [arrays[name].grad.count_nonzero() for name in ("x", "weight", "bias")] == [0, 0, 0]


@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 1), (F16, 2**15)])
def test_autocast_and_a_scaled_loss(device, dtype, scale):
    """In float16, `slopes / tokens` would underflow if the scale came only afterwards."""
    case = Loss("linear_cross_entropy_bwd", (4000, 64), dtype, classes=200, bias=A())
    values = case.inputs() | {"grad": torch.tensor(scale / 64).numpy()}
    arrays = leaves(case, device, "float32")
    with torch.autocast(device.partition(":")[0], getattr(torch, dtype)):
        loss = nk.linear_cross_entropy(*(arrays[name] for name in ("x", "weight", "target", "bias")))
    assert loss.dtype == torch.float32
    found = torch.autograd.grad(loss * scale / 64, [arrays[name] for name in ("x", "weight", "bias")])
    for gradient, want, slack in zip(found, case.expected(values), case.slacks(values)):
        narrow = gradient.to(getattr(torch, dtype))
        assert gradient.dtype == torch.float32 and torch.equal(gradient, narrow.float())
        assert_close(narrow, want, slack=slack + abs(want) * torch.finfo(narrow.dtype).eps / 2)


@pytest.mark.parametrize("reduction", ["mean", pytest.param("none", marks=pytest.mark.thorough)])
def test_it_traces_whole(device, reduction):
    compiled = torch.compile(nk.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_gradients(Loss("linear_cross_entropy", (3, 200), classes=200, reduction=reduction), device, compiled)
