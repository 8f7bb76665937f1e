"""Gradients through a frozen quantised weight."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import assert_close, noise
from tests.support.matrices import seeded, some_formats

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.on("cpu", "cuda")


def leaves(device, dtype=torch.float32):
    shapes = [(3, 256), (40,), (3, 40)]
    return [torch.tensor(noise(shape, seed=1), dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_gradients(layer, matrix, device):
    """Of `layer`, which is silu(x @ matrix.T + bias) + residual."""
    (x, bias, residual), ours, grad = leaves("cpu", torch.float64), leaves(device), torch.tensor(noise((3, 40)))
    (torch.nn.functional.silu(x @ torch.tensor(reference.dequantize(matrix)).T + bias) + residual).backward(
        grad.double()
    )
    layer(*ours).backward(grad.to(device))
    for mine, theirs in zip(ours, (x, bias, residual)):
        assert_close(mine.grad, theirs.grad.numpy())


@pytest.mark.parametrize("format", some_formats("q4_0"))
def test_gradients(device, format):
    matrix = seeded(format, (40, 256))
    weight = matrix.to(device)
    assert_gradients(lambda x, b, r: nk.linear(x, weight, b, activation="silu", residual=r), matrix, device)


def test_it_compiles_whole(device):
    pytest.importorskip("nkern.torch")
    weight = nk.quantize(torch.tensor(noise((40, 256)) / 32, device=device), "q4_0")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(x, bias, residual):
        return nk.linear(x, weight, bias, activation="silu", residual=residual)

    assert_gradients(layer, weight.to("cpu"), device)


def test_lora_adapters_learn_as_they_do_over_the_dense_weights(device):
    """The lower adapter's gradient comes through the upper layer's frozen weight."""
    matrices = [seeded("q4_0", (256, 256)), seeded("q4_0", (40, 256), seed=1)]
    before = [reference.dequantize(matrix) for matrix in matrices]

    def losses(weights, linear, **kind):
        x, target = (torch.tensor(noise(shape, seed=2) / 2, **kind) for shape in [(3, 256), (3, 40)])
        downs = [torch.tensor(noise((4, 256), seed=3) / 32, **kind, requires_grad=True) for _ in weights]
        ups = [torch.zeros(weight.shape[0], 4, **kind, requires_grad=True) for weight in weights]
        optimizer = torch.optim.SGD(downs + ups, 0.5)
        for _ in range(40):
            hidden = torch.tanh(linear(x, weights[0]) + x @ downs[0].T @ ups[0].T)
            loss = (linear(hidden, weights[1]) + hidden @ downs[1].T @ ups[1].T - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours = list(losses([matrix.to(device) for matrix in matrices], nk.linear, device=device))
    theirs = list(losses(list(map(torch.tensor, before)), torch.nn.functional.linear, dtype=torch.float64))
    assert ours[-1] < ours[0] / 20
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert all(np.array_equal(reference.dequantize(matrix), values) for matrix, values in zip(matrices, before))
