"""The plain functions under torch's autograd, eagerly and as custom ops."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.dispatch.op import Op
from tests.support.autograd import (
    CASES,
    TRACED,
    TWINNED,
    assert_same_gradients,
    gradients,
    leaves,
    sampled,
    tensor,
)
from tests.support.checking import BF16, F32, F64, A, Case, assert_close, noise
from tests.support.torch_twins import TORCH, torch

pytest.importorskip("nkern.torch")

from nkern.ir.schema import OPS

pytestmark = pytest.mark.on("cpu", "cuda")


def test_every_op_with_a_bwd_is_differentiable(device):
    promised = {name.removesuffix("_bwd") for name in nk.__all__ if name.endswith("_bwd")}
    assert promised <= {case.op for case in CASES} == {op.name for op in OPS.values() if op.vjp}


@pytest.mark.quick
@pytest.mark.parametrize("case", TWINNED, ids=str)
def test_gradients_are_torchs_in_float64(device, case):
    assert_same_gradients(case, device, getattr(nk, case.op))


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)], ids=["y", "pre_norm"])
@pytest.mark.parametrize("op", ["fused_add_rms_norm", "fused_add_layer_norm"])
def test_one_result_of_two_is_used(device, op, used):
    assert_same_gradients(Case(op, (3, 200)), device, getattr(nk, op), used)


@pytest.mark.parametrize("case", sampled(TWINNED) + [case for case in CASES if not case.twin()], ids=str)
def test_gradcheck(device, case):
    arrays = leaves(case, device, F64)

    def call(*given):
        return getattr(nk, case.op)(**dict(zip(arrays, given)), **case.options)

    assert torch.autograd.gradcheck(call, tuple(arrays.values()), fast_mode=True)


@pytest.mark.parametrize("case", sampled(TRACED), ids=str)
def test_opcheck(device, case, monkeypatch):
    calls = []
    monkeypatch.setattr(Op, "run", lambda op, arrays, options, out: [calls.append((op, arrays + options))] * 2)
    getattr(nk, case.op)(**leaves(case, device), **case.options)
    monkeypatch.undo()
    ((op, given),) = calls
    # A call that autograd does not record takes the tables of its Sequences as Arrays.
    given = [torch.from_dlpack(x).clone() if isinstance(x, nk.Array) else x for x in given]
    if not op.vjp:
        given = [x.detach() if isinstance(x, torch.Tensor) else x for x in given]
    assert set(torch.library.opcheck(getattr(torch.ops.nkern, op.key), tuple(given)).values()) == {"SUCCESS"}


def test_each_gradient_has_its_primals_dtype_under_autocast(device):
    case = Case("fused_add_rms_norm", (5, 256), BF16, residual=A(F32), weight=A(F32))
    arrays = leaves(case, device)
    with torch.autocast(device.partition(":")[0], torch.bfloat16):
        ours = gradients(nk.fused_add_rms_norm, arrays, {})
    for name, want in gradients(TORCH[case.op], leaves(case, "cpu", F64), {}).items():
        assert ours[name].dtype == arrays[name].dtype
        assert_close(ours[name], want.numpy(), name)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    from torch.utils.checkpoint import checkpoint

    def block(x, weight):
        return nk.silu_mul(nk.rms_norm(x, weight), x)

    ours, theirs = (leaves(Case("rms_norm", (3, 200)), *place) for place in [(device,), ("cpu", F64)])
    checkpoint(block, *ours.values(), use_reentrant=reentrant).backward(torch.ones(3, 200, device=device))
    TORCH["silu_mul"](TORCH["rms_norm"](**theirs), theirs["x"]).sum().backward()
    for name in ours:
        assert_close(ours[name].grad, theirs[name].grad.numpy())


def test_a_call_that_needs_no_gradient_records_nothing(device):
    x = tensor(noise((3, 200)), device)
    assert type(nk.silu(x).grad_fn).__name__ == "NkernSiluBackward"
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = nk.silu(x)
        assert not y.requires_grad
        assert_close(y, TORCH["silu"](x.detach().cpu().double()).numpy())


def test_float16_terms_of_a_gradient_neither_overflow_nor_vanish(device):
    def half(values):
        return tensor(np.array(values, np.float16), device)

    a = half([1])
    nk.mul(a, half([300, -299])).backward(half([300, 300]).detach())
    assert a.grad.tolist() == [300]
    x = half([[2**-13]])
    nk.linear(x, half([[2**-13]]), activation="relu").backward(half([[1024]]).detach())
    assert x.grad.tolist() == [[1 / 8]]


def test_double_backward_raises(device):
    x = tensor(noise((3, 200)), device)
    with pytest.raises(RuntimeError, match="silu: nkern has no double backward"):
        torch.autograd.grad(nk.silu(x).sum(), x, create_graph=True)


def test_overwriting_a_saved_result_is_noticed(device):
    y = nk.softmax(tensor(noise((3, 200)), device))
    nk.silu(y.detach(), out=y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.on("cuda")
def test_a_cuda_graph_of_forward_and_backward(device):
    case = Case("layer_norm", (3, 200))
    graphed = torch.cuda.make_graphed_callables(
        nk.layer_norm, tuple(tensor(np.ones_like(x), device) for x in case.inputs().values())
    )
    assert_same_gradients(case, device, lambda **arrays: graphed(*arrays.values()))


SUMMED = {
    "matmul": lambda ops, shared, rest: ops["matmul"](shared, rest),
    "matmul from the right": lambda ops, shared, rest: ops["matmul"](rest, shared[None]),
    "mul": lambda ops, shared, rest: ops["mul"](shared, rest),
    "blend": lambda ops, shared, rest: ops["blend"](shared, rest, 1.01, 1),
    "softmax": lambda ops, shared, rest: ops["softmax"](rest, mask=shared),
    "linear": lambda ops, shared, rest: ops["linear"](rest, rest[0], shared[0], activation="sigmoid"),
}


@pytest.mark.parametrize("op", SUMMED)
def test_a_broadcast_operands_gradient_is_rounded_once(device, op):
    values, grad = (noise((8, 8), BF16), noise((40, 8, 8), BF16, seed=1)), noise((40, 8, 8), BF16, seed=2)
    shared, rest = (tensor(x, device, BF16) for x in values)
    y = SUMMED[op](vars(nk), shared, rest.detach())
    y.backward(tensor(grad, device).detach())
    if op == "softmax":  # Its gradient comes from the rounded result.
        want = reference.softmax_bwd(grad, nk.to_numpy(y)).sum(0)
    else:
        wide = tensor(values[0], "cpu", F64)
        SUMMED[op](TORCH, wide, tensor(values[1], "cpu", F64).detach()).backward(tensor(grad, "cpu", F64).detach())
        want = wide.grad.numpy()
    assert_close(shared.grad, want)
