"""The three modules, and `patch`."""

import copy
import doctest
import io
import itertools

import pytest

import nkern as nk
from tests.support.checking import assert_close, noise
from tests.support.language_models import assert_near, seeded, shaken, transformers, with_rounding
from tests.support.torch_twins import torch

pytest.importorskip("nkern.torch")

import nkern.torch
from nkern.torch import families, patch

pytestmark = pytest.mark.on("cpu", "cuda")

NORMS = [
    ("RMSNorm", (200,), {}, (3, 200)),
    ("RMSNorm", ((10, 20),), {"eps": 0.5, "elementwise_affine": False}, (3, 10, 20)),
    ("LayerNorm", (200,), {"eps": 0.5, "bias": False}, (3, 200)),
    ("LayerNorm", ((10, 20),), {}, (3, 10, 20)),
    ("GroupNorm", (3, 6), {}, (2, 6, 4, 5)),
]


def step(module, x, device, dtype):
    """The result and every gradient."""
    given = torch.tensor(x, device=device, dtype=dtype if x.dtype.kind == "f" else None)
    y = module.to(device, dtype)(given.requires_grad_(given.is_floating_point()))
    y = getattr(y, "logits", y)
    y.backward(torch.tensor(noise(y.shape, seed=1), device=device, dtype=dtype))
    return [y, given.grad, *(parameter.grad for parameter in module.parameters())]


def assert_same_step(ours, theirs, x, device):
    """`theirs` runs in float64."""
    is_model = isinstance(ours, transformers.PreTrainedModel)
    moved = step(with_rounding(theirs), x, "cpu", torch.float64) if is_model else itertools.repeat(None)
    found = step(ours, x, device, torch.float32), step(theirs, x, "cpu", torch.float64)
    assert len(found[0]) == len(found[1])
    for got, want, other in zip(*found, moved):
        if want is None:
            continue
        assert want.any()
        if is_model:
            assert_near(got, want, other)
        else:
            assert_close(got, want.detach().numpy())


def tokens():
    return abs(noise((1, 3)) * 10).astype("int64") % 40 + 3


@pytest.mark.parametrize(("name", "sizes", "options", "shape"), NORMS)
def test_a_module_takes_torchs_arguments_and_state(device, name, sizes, options, shape):
    theirs, ours = shaken(getattr(torch.nn, name)(*sizes, **options)), getattr(nkern.torch, name)(*sizes, **options)
    ours.load_state_dict(theirs.state_dict())
    assert_same_step(ours, theirs, noise(shape), device)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_module_has_torchs_dtype_and_default_eps(device, name, autocast):
    x = torch.tensor(noise((5, 256)) / 1000, device=device).bfloat16()
    ours, theirs = (getattr(nn, name)(256, device=device, dtype=x.dtype) for nn in (nkern.torch, torch.nn))
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16, autocast):
        y, want = ours(x), theirs(x)
    widened = autocast and x.is_cuda and name == "RMSNorm"  # Not every release of torch does that.
    assert y.dtype == (torch.float32 if widened else want.dtype)
    theirs.eps = theirs.eps or torch.finfo(torch.float32).eps
    assert torch.allclose(y.bfloat16(), want.bfloat16(), rtol=2**-7)
    assert_close(y, theirs.cpu().double()(x.cpu().double()).detach().numpy())


def test_a_module_without_weights_still_checks_its_input(device):
    with pytest.raises(nk.ShapeError, match=r"LayerNorm: input has shape \(3, 7\), expected one ending in \(8,\)"):
        nkern.torch.LayerNorm(8, elementwise_affine=False)(torch.ones(3, 7, device=device))


@pytest.mark.on("cpu")
@pytest.mark.parametrize("activation", ["swish", "relu", "gelu", "gelu_new"])
def test_each_activation_has_its_gate(device, activation):
    theirs = seeded(hidden_act=activation).model.layers[0].mlp
    ours = copy.deepcopy(theirs)
    assert patch(ours) == {"gated_mlp": 1}
    assert_same_step(ours, theirs, 5 * noise((3, 200)), device)


def test_parameters_names_and_hooks_stay(device):
    model, seen = seeded().to(device), []
    parameters, mlp = dict(model.named_parameters()), model.model.layers[0].mlp
    model.model.norm.register_forward_hook(lambda *_: seen.append("norm"))
    patch(model)
    model.model.layers[0].post_attention_layernorm.register_forward_hook(lambda *_: seen.append("inner norm"))
    mlp.act_fn.register_forward_hook(lambda *_: seen.append("activation"))
    with nk.profile() as profile:
        model(torch.tensor(tokens(), device=device))
    assert seen == ["inner norm", "activation", "norm"]
    assert sorted(event.name for event in profile.events) == ["fused_add_rms_norm"] + ["rms_norm"] * 4 + [
        "rope"
    ] * 4 + ["silu_mul"]
    assert [(name, id(x)) for name, x in model.named_parameters()] == [(name, id(x)) for name, x in parameters.items()]
    assert isinstance(mlp, transformers.models.llama.modeling_llama.LlamaMLP)


@pytest.mark.on("cpu")
def test_what_is_not_known_for_sure_is_left_alone(device):
    class Custom(torch.nn.LayerNorm):
        pass

    rewired = torch.nn.LayerNorm(4)
    rewired.forward = torch.neg
    namesake = type("LlamaRMSNorm", (torch.nn.Identity,), {})()
    unknown_gate = seeded(hidden_act="mish").model.layers[0].mlp
    complex_norm = torch.nn.RMSNorm(4, dtype=torch.complex64)
    reasons = {
        "Custom is a subclass of LayerNorm": Custom(4),
        "LayerNorm has had its forward replaced": rewired,
        "LlamaRMSNorm is not a layer that nkern knows": namesake,
        "LlamaMLP has a MishActivation for its activation": unknown_gate,
        "RMSNorm has a Parameter of torch.complex64": complex_norm,
        "Linear has no norm or gated MLP that nkern knows": torch.nn.Linear(2, 2),
    }
    for reason, layer in reasons.items():
        with pytest.warns(UserWarning, match=f"patch replaced nothing: {reason}"):
            assert patch(layer) == {}
    with pytest.raises(TypeError, match=r"patch: model is .*, expected a torch\.nn\.Module"):
        patch("gpt2")


def test_a_patched_model_is_copied_saved_and_compiled(device, tmp_path):
    model, file = seeded(), io.BytesIO()
    patch(model)
    torch.save(copy.deepcopy(model), file)
    assert b"nkern.torch.families\nFusedLlamaMLP" in file.getvalue(), "saved models need this name to stay"
    families.fused.cache_clear()  # As in a new process.
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded.model.norm).__name__ == "FusedLlamaRMSNorm"
    model.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    layer = loaded.model.layers[0]
    layer.mlp.compile(fullgraph=True, backend="eager"), layer.input_layernorm.compile(fullgraph=True, backend="eager")
    assert_same_step(loaded, plain, tokens(), device)


@pytest.mark.on("cpu")
def test_the_example_of_patch(device):
    examples = doctest.DocTestParser().get_doctest(patch.__doc__, {}, "patch", None, None)
    assert doctest.DocTestRunner().run(examples) == (0, 2)
