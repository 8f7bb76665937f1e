"""The plain functions under torch.compile and torch.export."""

import pytest

import nkern as nk
from tests.support import children
from tests.support.autograd import BACKENDS, TWINNED, assert_same_gradients, sampled, tensor
from tests.support.checking import assert_close, noise
from tests.support.torch_twins import TORCH, torch

pytestmark = pytest.mark.on("cpu", "cuda")


def block(ops, x, weight, matrix):
    y, pre_norm = ops["fused_add_rms_norm"](x, ops["mul"](x, 0.5), weight=weight)
    y = ops["linear"](ops["silu_mul"](y.cos(), pre_norm), matrix)
    return ops["softmax"](ops["add"](y, matrix[:, 0].contiguous()), scale=0.01)


@pytest.mark.parametrize("case", sampled(TWINNED), ids=str)
def test_each_op_traces_whole(device, case):
    compiled = torch.compile(getattr(nk, case.op), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_gradients(case, device, compiled)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_graph_serves_every_number_of_rows(device, backend):
    ops = {name: getattr(nk, name) for name in nk.__all__}
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 5, 7):
        values = noise((rows, 200)), noise(200, seed=1), noise((20, 200), seed=2)
        ours, theirs = [tensor(x, device) for x in values], [tensor(x, "cpu", "float64") for x in values]
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            y, want = compiled(ops, *ours), block(TORCH, *theirs)
        assert_close(y, want.detach().numpy())
        y.square().sum().backward(), want.square().sum().backward()
        for x, expected in zip(ours, theirs):
            assert_close(x.grad, expected.grad.numpy())


@pytest.mark.parametrize("dtype", ["bfloat16", torch.bfloat16], ids=repr)
def test_a_dtype_is_traced_however_it_is_named(device, dtype):
    x = tensor(noise((5, 256)), device)
    y = torch.compile(lambda x: nk.rms_norm(x, out_dtype=dtype), fullgraph=True, backend="aot_eager")(x)
    assert y.dtype == torch.bfloat16
    assert_close(y, TORCH["rms_norm"](x.detach().cpu().double()).numpy())


def test_other_calls_run_between_graphs(device):
    def function(x):
        y = nk.copy(x + 1)
        for op in (nk.relu, nk.elu, nk.leaky_relu, nk.copy):  # More calls than Dynamo will compile one frame for.
            op(y, out=y)
        return nk.take(nk.silu(y, out=y) * 2, [2, 0])

    x = tensor(noise((3, 200)), device).detach()
    with torch._dynamo.config.patch(recompile_limit=2):
        y = torch.compile(function, backend="eager")(x)
    assert_close(y, 2 * TORCH["silu"]((x.cpu().double() + 1).relu())[[2, 0]].numpy())


def test_a_compiled_graph_drops_no_gradient(device):
    x = tensor(noise((3, 200)), device)
    with pytest.raises(RuntimeError, match="sum: x requires grad"):
        torch.compile(lambda x: nk.sum(x * 2), backend="eager")(x)


def test_export(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return nk.gelu(nk.softmax(x), "tanh")

    x = tensor(noise((3, 200)), device).detach()
    program = torch.export.export(Model(), (torch.zeros_like(x),))
    assert_close(program.module()(x), TORCH["gelu_tanh"](x.cpu().double().softmax(-1)).numpy())


@pytest.mark.on("cpu")
def test_nothing_more_needs_importing(device):
    def compiled_first():
        import torch

        import nkern as nk

        x = torch.tensor([-1.0, 2.0] * 100, requires_grad=True)
        torch.compile(lambda x: nk.relu(x).sum(), fullgraph=True, backend="eager")(x).backward()
        return x.grad.tolist()

    assert children.run(compiled_first) == [0, 1] * 100
