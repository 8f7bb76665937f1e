"""transformers' Llama, with the seeded weights."""

from collections.abc import Callable

import numpy as np
import torch
import transformers

from benchmarks.models import Checkpoint, LlamaSize


def prompt(size: LlamaSize, device: str, dtype: str, tokens: int) -> tuple[np.ndarray, Callable[[], object]]:
    """The last token's logits, and a call that works out only those and fills a cache, as `generate` does."""
    config = transformers.LlamaConfig(**size.settings())
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).eval()
    tensors = {name: torch.from_dlpack(x).to(device) for name, x in Checkpoint(size, device, dtype).items()}
    model.load_state_dict({"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    given = torch.tensor([size.prompt(tokens)], device=device)

    @torch.inference_mode()
    def call() -> torch.Tensor:
        return model(given, logits_to_keep=1).logits[0]

    return call().float().cpu().numpy(), call
