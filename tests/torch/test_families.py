"""Each family that `patch` knows, against its unpatched model in float64."""

import copy
from collections import Counter

import pytest

import nkern as nk
from tests.support.language_models import assert_learns_the_same, batch, seeded
from tests.support.torch_twins import torch

pytest.importorskip("nkern.torch")

from nkern.torch import families, patch

pytestmark = pytest.mark.on("cpu", "cuda")

MODELS = [
    pytest.param(kind, head != "ForCausalLM", id=f"{kind}-{head}")
    for kind, family in families.FAMILIES.items()
    for head in family.heads
]


@pytest.mark.parametrize(("kind", "vision"), MODELS)
def test_the_loss_and_every_gradient(device, kind, vision):
    theirs = seeded(kind, vision=vision)
    ours, family = copy.deepcopy(theirs), families.FAMILIES[kind]
    # A picture's tokens have a position along each of three axes.
    places = {"position_ids": torch.arange(30).reshape(3, 2, 5) % 7} if "vl" in kind else {}
    replaced = patch(ours)
    assert {"rms_norm", "rope", "loss"} <= replaced.keys()
    assert ("gated_mlp" in replaced, "residual" in replaced) == (bool(family.mlp), bool(family.block))

    for loss in ("cross_entropy", "linear_cross_entropy"):
        with nk.profile() as profile:
            assert_learns_the_same(ours, theirs, device, **places)
        ran = Counter(event.name for event in profile.events)
        assert ran[loss] == 1 and ran["rope"] >= 2
        assert ran["fused_add_rms_norm"] == replaced.get("residual", 0)
        assert (ours(**batch(device)).logits is None) == (loss == "linear_cross_entropy")
        if loss == "cross_entropy":
            assert patch(ours, fused_loss=True) == {"fused_loss": 1}


@pytest.mark.on("cpu")
def test_every_name_in_the_table_is_a_class(device):
    for name in families.LAYERS:
        assert issubclass(getattr(families, f"Fused{name}"), torch.nn.Module)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "olmo2"])
def test_a_norm_gives_the_dtype_that_its_own_would(device, kind):
    theirs = seeded(kind).model.norm.to(device)
    ours, x = copy.deepcopy(theirs), torch.randn(3, 200, device=device).bfloat16()
    patch(ours)
    torch.testing.assert_close(ours(x), theirs(x), rtol=2**-7, atol=0)
