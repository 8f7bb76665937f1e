"""What a kind of model provides, and the chunked prefill that all share. Arguments have been checked."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

import nkern as nk
from nkern.models.weights import Weights

BatchOf = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
"""From tokens laid end to end, their sequences' lengths and their slots, the batch that `hidden` takes."""


class Network(ABC):
    chunk_tokens = 2048
    """The most tokens that go through the layers together, which bounds the memory that a prompt takes."""
    context: int | None = None
    """The most tokens that a slot can read."""

    def __init__(self, weights: Weights, vocabulary: int, description: str) -> None:
        self.device, self.dtype, self.vocabulary = weights.device, weights.dtype, vocabulary
        self.description, self.kept = description, weights.kept

    @abstractmethod
    def hidden(self, batch: Any, rows: np.ndarray | None) -> nk.Array:
        """The residual stream after the last layer: these rows of it, or with None, all."""

    @abstractmethod
    def logits(self, stream: nk.Array, out: nk.Array | None = None) -> nk.Array:
        """In float32."""

    def prefill(self, prompts: list[np.ndarray], slots: list[int], batch_of: BatchOf, all_logits: bool) -> nk.Array:
        """Feed prompts of any lengths, laid end to end and cut into chunks."""
        tokens = np.concatenate([np.empty(0, np.int32), *prompts], dtype=np.int32)
        bounds = np.cumsum([0, *map(len, prompts)])
        logits = nk.empty((len(tokens) if all_logits else len(prompts), self.vocabulary), device=self.device)
        for start in range(0, len(tokens), self.chunk_tokens):
            stop = min(start + self.chunk_tokens, len(tokens))
            lengths = np.diff(bounds.clip(start, stop))
            batch = batch_of(tokens[start:stop], lengths[lengths > 0], np.compress(lengths > 0, slots))
            first, last = (start, stop) if all_logits else np.searchsorted(bounds[1:], [start, stop], "right")
            ends = None if all_logits else bounds[1:][first:last] - 1 - start
            self.logits(self.hidden(batch, ends), logits[first:last])
        return logits
