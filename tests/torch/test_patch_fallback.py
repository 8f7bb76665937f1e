"""A patched model does all that the unpatched one did."""

import copy

import pytest

import nkern as nk
from tests.support.checking import noise
from tests.support.torch_twins import torch

llama = pytest.importorskip("transformers.models.llama.modeling_llama")

from torch.autograd import forward_ad  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402

from nkern.torch import patch  # noqa: E402

pytestmark = pytest.mark.on("cpu", "cuda")


class Marked(torch.Tensor):
    pass


def both(model):
    """The model, and a patched copy."""
    ours = copy.deepcopy(model)
    assert patch(ours)
    return ours, model


def layers(device):
    torch.manual_seed(0)
    mlp = llama.LlamaMLP(llama.LlamaConfig(hidden_size=200, intermediate_size=200, num_attention_heads=4))
    norms = torch.nn.LayerNorm(200), torch.nn.RMSNorm(200), torch.nn.GroupNorm(2, 200), llama.LlamaRMSNorm(200)
    return torch.nn.Sequential(mlp, *norms).to(device)


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


USES = {
    "subclass": lambda model, x: model(x.as_subclass(Marked)),
    "wrapper": lambda model, x: model(TwoTensor(x, 2 * x)).b,
    "vmap": lambda model, x: torch.func.vmap(model)(x[:, None]),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sin().sum())(x),
    "forward mode": dual,
    "jit": lambda model, x: torch.jit.trace(model, torch.ones_like(x), check_trace=False)(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "mixed dtypes": lambda model, x: model[-1](x.double()),
    "meta": lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", USES)
def test_what_our_ops_do_not_take_goes_to_the_original(device, use):
    x = torch.tensor(noise((3, 200)), device=device)
    got, want = (USES[use](model, x) for model in both(layers(device)))
    assert type(got) is type(want) and want.any()
    assert torch.equal(got, want)


@pytest.mark.filterwarnings("ignore")
def test_an_encoder_that_nests_its_padded_batch(device):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(200, 4, 8, batch_first=True), 2)
    x, found = torch.tensor(noise((2, 3, 200)), device=device), []
    for model in both(encoder.to(device).eval()):
        model.layers[1].register_forward_hook(lambda *_: None)
        with torch.no_grad():
            found.append(model(x, src_key_padding_mask=torch.tensor([[0, 0, 0], [0, 0, 1]], device=device).bool()))
    assert found[1].any() and torch.allclose(*found, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "order"), [((2, 6, 4, 5), torch.channels_last), ((2, 6, 4, 5, 1), torch.channels_last_3d)]
)
def test_group_norm_keeps_channels_last(device, shape, order):
    ours, theirs = both(torch.nn.GroupNorm(3, 6, device=device))
    x = torch.tensor(noise(shape), device=device)
    y = ours(x.contiguous(memory_format=order))
    assert y.is_contiguous(memory_format=order) and ours(x).is_contiguous()
    assert torch.allclose(y, theirs(x), atol=1e-5)


def test_layers_under_accelerates_hooks(device):
    accelerate = pytest.importorskip("accelerate")
    model, x = layers("cpu"), torch.tensor(noise((3, 200)))
    with torch.no_grad():
        want = model(x)
        accelerate.cpu_offload(model, torch.device(device))
        assert patch(model) == {"gated_mlp": 1, "layer_norm": 1, "rms_norm": 2, "group_norm": 1}
        with nk.profile() as profile:
            assert torch.allclose(model(x).cpu(), want, atol=1e-4)
    assert len(profile.events) == 5
