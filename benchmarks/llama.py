"""A training step of one seeded Llama: unpatched, on nkern's kernels, and on Liger's."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import nkern.torch
from benchmarks.models import LLAMAS

FUSED = "nkern, fused loss"

MODELS = {"cuda": (LLAMAS["1B"], torch.bfloat16, (4, 2048)), "cpu": (LLAMAS["135M"], torch.float32, (2, 128))}
"""The size, the dtype and the batch."""


class Step:
    """Forward, backward and AdamW, on a library's own copy of the model."""

    def __init__(self, library: str, model: Any, tokens: Tensor) -> None:
        from transformers.models.llama import modeling_llama

        self._model, self._tokens, self._names = copy.deepcopy(model).train(), tokens, vars(modeling_llama)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-5, fused=True)
        before = dict(self._names)
        if library == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama(model=self._model)
        elif library != "eager":
            nkern.torch.patch(self._model, fused_loss=library == FUSED)
        # Liger replaces some of that module's globals, which no other library's step may see.
        self._own = {name: self._names[name] for name in before if self._names[name] is not before[name]}
        self._usual = {name: before[name] for name in self._own}
        self._names.update(self._usual)

    def __call__(self) -> Tensor:
        self._names.update(self._own)
        try:
            loss = self._model(input_ids=self._tokens, labels=self._tokens, use_cache=False).loss
        finally:
            self._names.update(self._usual)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def peak_bytes(self) -> int:
        """On CUDA, as if no other model were there."""
        others = torch.cuda.memory_allocated() - self._resting_bytes()
        torch.cuda.reset_peak_memory_stats()
        self()
        return torch.cuda.max_memory_allocated() - others

    def _resting_bytes(self) -> int:
        moments = (x for state in self._optimizer.state.values() for x in state.values())
        return sum(x.nbytes for x in (*self._model.parameters(), *moments))


def steps(device: str, libraries: Iterable[str]) -> dict[str, Step]:
    """For any of "eager", "liger", "nkern" and FUSED."""
    import transformers

    size, dtype, batch = MODELS[device]
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**size.settings()), dtype=dtype)
        tokens = torch.randint(size.vocabulary, batch)
    return {library: Step(library, model, tokens) for library in libraries}
