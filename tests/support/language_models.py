"""Small seeded models from transformers."""

import pytest

from tests.support.torch_twins import torch

transformers = pytest.importorskip("transformers")


SIZES = {"hidden_size": 200, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 200, "num_hidden_layers": 2, "vocab_size": 50}


def shaken(module):
    """New weights of 0 or 1 would hide a mistake in how they are used."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1 or "Norm" in type(module).__name__:
                parameter += 0.3 * torch.randn_like(parameter)
    return module


def seeded(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return shaken(transformers.AutoModelForCausalLM.from_config(config)).eval()
