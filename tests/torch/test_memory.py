"""Torch moves a tensor's memory and counts the writes to it, which graphs and Arrays must follow."""

import pytest

import nkern as nk
from tests.support.checking import assert_close, noise
from tests.support.torch_twins import torch

pytestmark = pytest.mark.on("cpu", "cuda")

MOVES = {
    "to": lambda layer: layer.to(torch.bfloat16),
    "share_memory": lambda layer: layer.share_memory(),
    "resize": lambda layer: layer.weight.untyped_storage().resize_(0),
}


def on(device, values, **options):
    return torch.tensor(values, dtype=torch.float32, device=device, **options)


@pytest.mark.parametrize("borrow", [lambda x: x, nk.asarray], ids=["tensor", "array"])
@pytest.mark.parametrize("move", MOVES)
def test_memory_that_has_moved_is_held_or_refused(device, move, borrow):
    layer, x = torch.nn.Linear(200, 20, device=device).requires_grad_(False), on(device, noise((3, 200)))
    weight, want = borrow(layer.weight), noise((3, 200)) @ layer.weight.cpu().double().numpy().T
    with nk.capture(device) as graph:
        y = nk.linear(x, weight)
    MOVES[move](layer)
    litter = [torch.full((20, 200), 7.0, device=device) for _ in range(8)]
    if (move == "to" and borrow is nk.asarray) or (move == "share_memory" and device != "cpu"):
        graph.replay()
        assert_close(y, want)
    else:
        uses = [nk.relu, nk.to_numpy, nk.asarray, lambda x: x[1:], torch.from_dlpack] * (borrow is nk.asarray)
        for use in (lambda _: graph.replay(), *uses):
            with pytest.raises(RuntimeError, match="whose memory torch has since moved or freed"):
                use(weight)
    assert all((tensor == 7).all() for tensor in litter)


@pytest.mark.parametrize("written", ["out", "array", "result", "state", "nested"])
def test_autograd_notices_a_replay(device, written):
    x, saved = on(device, [[[1, 2]]]), on(device, [[3, 4]])
    with nk.capture(device) as graph:
        if written == "result":
            saved = nk.relu(x)
        elif written == "state":
            nk.token_shift(x, x, saved, update=True)
        else:
            nk.relu(x[0], out=nk.asarray(saved)[:] if written == "array" else saved)
    if written == "nested":
        with nk.capture(device) as outer:
            graph.replay()
        graph = outer
    graph.replay()
    weight = on(device, [1, 1], requires_grad=True)
    spoiled, sound = (weight * saved).sum(), (weight * x).sum()
    graph.replay()
    sound.backward()
    assert weight.grad.tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


def test_autograd_notices_a_write_through_an_array(device):
    saved = on(device, [3, 4])
    loss = (on(device, [1, 1], requires_grad=True) * saved).sum()
    nk.relu(on(device, [5]), out=nk.asarray(saved)[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_backward_pass_waits_for_a_replay(device):
    w, grad = on(device, [-1, 2], requires_grad=True), on(device, [3, 4])
    with nk.capture(device) as graph:
        y = nk.relu(nk.relu(w))
        with pytest.raises(RuntimeError, match="call backward after a replay"):
            y.backward(grad, retain_graph=True)
    with pytest.raises(RuntimeError, match="call backward after a replay"):
        y.backward(grad, retain_graph=True)
    assert w.grad is None
    graph.replay()
    y.backward(grad)
    assert w.grad.tolist() == [0, 4]
