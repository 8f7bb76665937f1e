"""Drawing tokens from a language model, for arguments that have been checked. Nothing here is particular to RWKV."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

import nkern as nk
from nkern.core.dtypes import FLOAT16, DType
from nkern.core.strides import ceil_div

Pairs = list[tuple[int, int]]
"""Each is a sequence's number and its next token."""


class Reader(Protocol):
    """A model with some sequences' states. Both calls return a row of float32 logits for each sequence."""

    def read(self, prompts: list[np.ndarray]) -> nk.Array: ...

    def step(self, pairs: Pairs, tokens: np.ndarray | nk.Array) -> nk.Array:
        """`tokens` are those of `pairs`, perhaps on the device already."""


class Sampler:
    """Draws for `count` sequences, from the logits of a model of this `dtype`."""

    def __init__(
        self, op: str, count: int, temperature: float, top_p: float, seed: int | None, device: str, dtype: DType
    ) -> None:
        self._op, self._temperature, self._top_p, self._dtype = op, temperature, top_p, dtype
        # With a generator each, what a sequence draws does not depend on how many others there are.
        self._generators = np.random.default_rng(seed).spawn(count)
        self._uniform = nk.zeros(count, device=device)
        # The tokens, and the sums of their logits, which are finite only if every logit is: one download fetches both.
        # Rows that start on 16 bytes take the same kernels whatever the count.
        self._results = nk.zeros((2, 4 * ceil_div(count, 4)), device=device)

    def draw(self, logits: nk.Array, sequences: list[int]) -> tuple[nk.Array, np.ndarray]:
        """The tokens, on the device and on the host."""
        count = len(sequences)
        uniform = self._uniform[:count]
        if self._temperature:
            nk.copy(np.array([self._generators[each].random(dtype=np.float32) for each in sequences]), out=uniform)
        drawn = nk.sample(logits, uniform, temperature=self._temperature, top_p=self._top_p)
        nk.copy(drawn, out=self._results[0, :count])
        nk.sum(logits, axis=1, out=self._results[1, :count])
        tokens, sums = nk.to_numpy(self._results)[:, :count]
        if not (finite := np.isfinite(sums)).all():
            raise self._not_finite(sequences[finite.argmin()])
        return drawn, tokens.astype(np.int32)

    def _not_finite(self, sequence: int) -> FloatingPointError:
        cause = "a weight in the checkpoint is NaN or infinite"
        if self._dtype == FLOAT16:
            cause = f"float16 overflowed: load the model with dtype bfloat16 or float32. If that fails too, {cause}"
        return FloatingPointError(f"{self._op}: the logits of prompt {sequence} are NaN or infinite. Probably {cause}")


def rounds(reader: Reader, sampler: Sampler, prompts: list[np.ndarray], steps: int, stops: set[int]) -> Iterator[Pairs]:
    """A token for each unfinished sequence, up to `steps` times. They are read only when the next are asked for."""
    logits, going = reader.read(prompts), list(range(len(prompts)))
    for left in reversed(range(steps if going else 0)):
        drawn, tokens = sampler.draw(logits, going)
        pairs = list(zip(going, tokens.tolist()))
        yield pairs
        kept = [row for row, (_, token) in enumerate(pairs) if token not in stops]
        if not (left and kept):
            return
        going = [going[row] for row in kept]
        logits = reader.step([pairs[row] for row in kept], drawn if len(kept) == len(pairs) else tokens[kept])
