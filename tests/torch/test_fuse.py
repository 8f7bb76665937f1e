"""Fused functions under torch's autograd, torch.compile and torch.export."""

import numpy as np
import pytest

import nkern as nk
from tests.support.autograd import BACKENDS, compiled, tensor
from tests.support.checking import assert_close, noise
from tests.support.fused import differences, expected, gated_arguments, gated_norm, scaled_sum
from tests.support.torch_twins import torch

make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx

pytestmark = pytest.mark.on("cpu", "cuda")


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_a_function_that_was_never_called(device, backend):
    fresh = nk.fuse(gated_norm.__wrapped__)
    call = compiled(lambda x, gate, weight: fresh(x, gate, weight, eps=1e-6) * 2, backend, dynamic=True)
    for rows in (3, 4):
        arguments, grad = gated_arguments((rows, 200)), noise((rows, 200), seed=9)
        leaves = [tensor(x, device) for x in arguments[:3]]
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            y = call(*leaves)
        assert_close(y, 2 * expected(gated_norm, arguments)[0])
        found = torch.autograd.grad(y, leaves, torch.tensor(grad, device=device))
        for got, want in zip(found, differences(gated_norm, [2 * grad], arguments), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_results_that_are_unused_or_bool_and_arrays_that_are_frozen(device, backend):
    three = nk.fuse(lambda x, y: (x > y, x * y, x + y))
    x, y = tensor(noise(9), device), tensor(noise(9, seed=1), device).detach()
    above, product, _ = compiled(lambda x, y: three(x, y), backend, dynamic=True)(x, y)
    product.sum().backward()
    assert torch.equal(above, x > y) and torch.equal(x.grad, y)


def test_compiled_code_tells_functions_and_numbers_apart(device):
    call = torch.compile(lambda f, x, n: f(x, x, n) + scaled_sum(x, x, 1.0), fullgraph=True, backend="aot_eager")
    x = torch.ones(8, device=device)
    forms = [nk.fuse(lambda x, y, n, k=k: x + y * (n * k)) for k in (1, 10)]
    assert [call(f, x, n)[0].item() for f in forms for n in (2.0, 3.0)] == [5, 6, 23, 33]


def test_it_compiles_by_itself_and_exports(device):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return scaled_sum(x, x, 4.0)

    x = torch.ones(8, device=device)
    assert torch.compile(scaled_sum, fullgraph=True, backend="eager")(x, x, 2.0).tolist() == [3] * 8
    assert torch.export.export(Layer(), (x,)).module()(x).tolist() == [5] * 8


def test_an_exported_op_is_named_by_its_work_and_not_its_place(device):
    def named(function):
        graph = make_fx(lambda x: nk.fuse(function)(x), tracing_mode="fake")(torch.ones(8, device=device)).graph
        return next(str(node.target) for node in graph.nodes if "nkern" in str(node.target))

    first = named(lambda x: x * 2)
    assert first == named(lambda x: x * 2) != named(lambda x: x * 3)


def test_out_runs_between_compiled_graphs(device):
    fresh, x = nk.fuse(scaled_sum.__wrapped__), torch.ones(8, device=device)
    call = torch.compile(lambda x, out: fresh(x + 1, x, 2.0, out=out) * 2, backend="eager")
    assert call(x, out := torch.empty_like(x)).tolist() == [8] * 8 and out.tolist() == [4] * 8


def test_out_would_lose_the_gradient(device):
    x = tensor(np.ones(8, "float32"), device)
    with pytest.raises(RuntimeError, match="scaled_sum: x requires grad"):
        scaled_sum(x, x, 2.0, out=torch.empty_like(x))
