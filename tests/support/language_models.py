"""Small seeded models from transformers."""

import copy
import importlib

import pytest

from tests.support.torch_twins import torch

transformers = pytest.importorskip("transformers")


SIZES = {"hidden_size": 200, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 200, "num_hidden_layers": 2, "vocab_size": 50}


def shaken(module):
    """New weights of 0 or 1 would hide a mistake in how they are used."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("A_log"):  # With its usual decays, linear attention's gradient is mostly rounding.
                parameter.fill_(-2)
            if parameter.ndim == 1 or "Norm" in type(module).__name__:
                parameter += 0.3 * torch.randn_like(parameter)
    return module


_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 200}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_WHOLE_HEADS = {"hidden_size": 200, "num_attention_heads": 1, "num_key_value_heads": 1}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [40, 30, 30]}}
_QUIRKS = {
    "mixtral": {"num_local_experts": 2, "output_router_logits": True},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen2_moe": _SHARED,
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_next": _SHARED | _HYBRID,
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _SHARED | _HYBRID,
    "qwen2_vl": _WHOLE_HEADS | _SECTIONS,
    "qwen2_5_vl": _WHOLE_HEADS | _SECTIONS,
    "qwen3_vl": _SECTIONS,
    "qwen3_vl_moe": _EXPERTS | _SECTIONS | {"mlp_only_layers": [0]},
    "gemma2": {"final_logit_softcapping": 0.5},
    "gemma3": {"final_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 0.3, "residual_multiplier": 0.4},
    "phi3": {"partial_rotary_factor": 0.4},
    "olmo2": _WHOLE_HEADS,
    "olmo3": _WHOLE_HEADS,
}
"""What makes a family small, and brings out where it differs from Llama."""
_IN_ANY_DTYPE = {"experts_implementation": "eager"}
_EYES = {"depth": 1, "num_hidden_layers": 1, "num_heads": 1, "num_attention_heads": 1, "deepstack_visual_indexes": []}
_EYES |= dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size", "out_hidden_size"), 8)


def seeded(kind="llama", *, vision=False, **changes):
    """A family's causal language model, or with `vision` the one that could also see."""
    torch.manual_seed(0)
    sizes = copy.deepcopy(SIZES | _QUIRKS.get(kind, {})) | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    if vision:
        config = transformers.AutoConfig.for_model(kind, text_config=sizes | changes, vision_config=dict(_EYES))
        return shaken(transformers.AutoModelForImageTextToText.from_config(config, **_IN_ANY_DTYPE)).eval()
    text = f"{kind}_text" if f"{kind}_text" in transformers.CONFIG_MAPPING else kind
    config = transformers.AutoConfig.for_model(text, **sizes | changes)
    return shaken(transformers.AutoModelForCausalLM.from_config(config, **_IN_ANY_DTYPE)).eval()


def batch(device="cpu", seed=0):
    """A call's arguments, with padding and with labels that are ignored."""
    tokens = torch.randint(3, 50, (2, 5), generator=torch.Generator().manual_seed(seed))
    mask = torch.tensor([[1] * 5, [1, 1, 1, 1, 0]])
    labels = tokens.masked_fill(mask == 0, -100)
    labels[0, : 1 + seed % 3] = -100
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device), "labels": labels.to(device)}


def with_rounding(model):
    """A copy each of whose products, and each one's gradient, is off at random by 8 float32 roundings, as it may be."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)

    def rounded(y):
        return y + 8 * 2**-24 * y.detach().square().mean().sqrt() * torch.randn(y.shape, generator=generator)

    def disturb(module, inputs, y):
        if y.requires_grad:
            y.register_hook(rounded)
        return rounded(y)

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(disturb)
    return model


def assert_near(got, want, moved, subject=""):
    """`want` is from a model in float64, and `moved` from that model `with_rounding`.

    A whole model's rounding is mostly that of torch's products. The gradients of queries and keys magnify it, patched
    or not: softmax ignores what all keys share, so their terms cancel. So each may be off by as much as it moves in
    float64 when the products are rounded.
    """
    allowed = max(1e-5 * want.norm(), 3 * (moved - want).norm())
    error, size = (got.cpu() - want).norm(), want.norm()
    assert error < allowed < 2e-4 * size, f"{subject} is off by {error / size:.1e}, and may be by {allowed / size:.1e}"


def learned(model, device="cpu", call=None, **arguments):
    """The loss of a training call and its gradients, by name."""
    given = batch() | arguments
    model.train().zero_grad()
    torch.manual_seed(0)
    # torch's fused float32 attention has errors of its own, in the gradients that cancel.
    backends = importlib.import_module("torch.nn.attention")
    with backends.sdpa_kernel(backends.SDPBackend.MATH):
        loss = (model if call is None else call)(
            **{name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}
        ).loss
        loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_learns_the_same(ours, theirs, device, call=None, **arguments):
    """`theirs` runs in float64."""
    want, moved = (learned(each, **arguments) for each in (theirs.double(), with_rounding(theirs)))
    got = learned(ours.to(device), device, call, **arguments)
    assert got.keys() == want.keys() and len(got) > 1
    for name in want:
        assert_near(got[name], want[name], moved[name], name)
