"""Under torch's modes and transforms, and on whatever autograd hands back, an op is right or refused."""

import pytest

import nkern as nk
from tests.support.checking import assert_close, noise
from tests.support.torch_twins import torch

pytest.importorskip("nkern.torch")

from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.on("cpu", "cuda")


def _untraceable(x):
    """A copy, by way of a call that has no custom op."""
    return nk.copy(x, out=torch.empty_like(x))


class Halving(TorchFunctionMode):
    """It would leave a kernel half the room that it asked for."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}) | ({"dtype": torch.float16} if function is torch.empty_strided else {}))


@pytest.fixture
def x(device):
    x = torch.tensor([-1.0, 2.0], device=device)
    nk.relu(x), _untraceable(x), nk.relu(x, out=x.clone())  # What is remembered must not serve under a mode.
    return x


def test_a_real_tensor_under_the_fake_mode(x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        y = nk.relu(x)
        for call in (_untraceable, nk.asarray, lambda x: nk.relu(x, out=x)):
            with pytest.raises(TypeError, match=r"torch cannot trace this call|torch is tracing"):
                call(x)
    assert (type(y), y.shape, x.tolist()) == (FakeTensor, (2,), [-1, 2])


@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.func.vmap, torch.func.jacrev])
def test_a_constant_inside_a_transform(x, transform):
    got, want = (transform(lambda other, relu=relu: relu(x) * other)(x + 4) for relu in (nk.relu, torch.relu))
    assert want.any() and torch.equal(got, want)
    with pytest.raises(TypeError, match="copy: torch cannot trace this call"):
        transform(lambda other: _untraceable(x) * other)(x)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=str)
def test_make_fx_sees_a_patched_layer(device, options):
    import nkern.torch

    layer, x = nkern.torch.LayerNorm(200, device=device), torch.tensor(noise((3, 200)), device=device)
    traced = make_fx(layer, **options)(torch.ones_like(x))
    assert "nkern.layer_norm" in traced.code
    assert_close(traced(x), torch.layer_norm(x.cpu().double(), (200,)).numpy())


def test_export_of_an_op_on_a_constant(x):
    class Model(torch.nn.Module):
        def forward(self, other):
            return nk.relu(x) + other

    assert torch.export.export(Model(), (torch.zeros_like(x),)).module()(x).tolist() == [-1, 4]


@pytest.mark.parametrize("mode", [lambda: FlopCounterMode(display=False), Halving, lambda: torch.device("meta")])
def test_a_mode_that_only_watches_changes_nothing(x, mode):
    out = x.clone()
    with mode():
        results = nk.relu(x), _untraceable(nk.relu(x)), nk.relu(x, out=out), nk.relu(nk.asarray(x))
    assert [nk.to_numpy(y).tolist() for y in results] == [[0, 2]] * 4


AFTERWARDS = {
    "zeros without memory": lambda y: y.sgn().sum(),
    "a negated view": lambda y: (torch.complex(y.new_zeros(()), y).conj() * 3j).real.sum(),
    "sparse": lambda y: torch.nn.functional.embedding(y.new_ones(2, dtype=torch.long), y, sparse=True).square().sum(),
}


@pytest.mark.parametrize("kind", AFTERWARDS)
def test_a_gradient_without_plain_memory(device, kind):
    found = []
    for relu in (nk.relu, lambda x: x * (x > 0)):
        x = torch.tensor([[5.0, 1.0], [-1.0, 2.0]], device=device, requires_grad=True)
        (AFTERWARDS[kind](relu(x * 2)) + x.sum()).backward()
        found.append(x.grad.tolist())
    assert found[0] == found[1]


def test_gradients_that_are_wrapped_or_batched(x):
    y = nk.relu(x.requires_grad_())
    grads = torch.tensor([[3.0, 4.0], [5.0, 6.0]], device=x.device)

    def backward(grad, **options):
        return torch.autograd.grad(y, x, grad, retain_graph=True, **options)[0]

    pair = backward(TwoTensor(grads[0].clone(), grads[1].clone()))
    assert [pair.a.tolist(), pair.b.tolist()] == [[0, 4], [0, 6]]
    assert backward(grads, is_grads_batched=True).tolist() == [[0, 4], [0, 6]]
    assert torch.func.vmap(backward)(grads).tolist() == [[0, 4], [0, 6]]
    assert backward(torch._neg_view(grads[0])).tolist() == [0, -4]
