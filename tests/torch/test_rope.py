"""Rotary embeddings under autograd and torch.compile, against transformers' own formula in float64."""

import pytest

import nkern as nk
from tests.support.autograd import tensor
from tests.support.checking import F64, assert_close, noise
from tests.support.torch_twins import torch

pytest.importorskip("nkern.torch")
llama = pytest.importorskip("transformers.models.llama.modeling_llama")

pytestmark = pytest.mark.on("cpu", "cuda")


@pytest.mark.parametrize("compiled", [False, True])
def test_the_result_and_the_gradient(device, compiled):
    rope = torch.compile(nk.rope, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else nk.rope
    tables, positions = list(map(torch.from_dlpack, nk.rope_tables(11, 64, device=device))), [[3, 1, 4, 10, 5]] * 2
    x, exact, grad = tensor(noise((2, 5, 3, 64)), device), tensor(noise((2, 5, 3, 64)), "cpu", F64), noise(64, seed=1)
    y = rope(x, *tables, positions=torch.tensor(positions, device=device))
    doubled = [table.cpu().double()[torch.tensor(positions)].repeat(1, 1, 2) for table in tables]
    want, _ = llama.apply_rotary_pos_emb(exact, exact, *doubled, unsqueeze_dim=2)
    for result in (y, want):
        (result * torch.tensor(grad, device=result.device)).sum().backward()
    assert_close(y, want.detach().numpy())
    assert_close(x.grad, exact.grad.numpy())


def test_a_tables_gradient_is_not_dropped_in_silence(device):
    x, table = tensor(noise((2, 5, 3, 64)), device), tensor(noise((5, 32)), device)
    with pytest.raises(RuntimeError, match="rope: sin requires grad, expected tables that are constants"):
        nk.rope(x, table.detach(), table).sum().backward()
