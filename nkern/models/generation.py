"""The one generation loop, for arguments that have been checked."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

import nkern as nk
from nkern.models.sampling import Sampler

Pairs = list[tuple[int, int]]
"""Each is a sequence's number and its next token."""


class Reader(Protocol):
    """A model with some sequences' states. Logits have a float32 row for each sequence, and perhaps more."""

    def rooms(self, prompts: list[np.ndarray]) -> list[int | None]:
        """How many tokens each sequence can read after its prompt, if there is a limit."""

    def read(self, prompts: list[np.ndarray]) -> nk.Array: ...

    def step(self, pairs: Pairs) -> nk.Array: ...

    def rehearse(self, count: int) -> nk.Array:
        """Get ready to step so many sequences. The logits hold nothing."""


def rounds(reader: Reader, sampler: Sampler, prompts: list[np.ndarray], steps: int, stops: set[int]) -> Iterator[Pairs]:
    """A token for each unfinished sequence, up to `steps` times. They are read only when the next are asked for."""
    limits = [steps if room is None else min(steps, room + 1) for room in reader.rooms(prompts)]
    logits, going = reader.read(prompts), list(range(len(prompts)))
    if max(limits, default=0) > 1:  # So that nothing compiles once the text has begun.
        fewer = range((len(going) - 1).bit_length() if stops or len(set(limits)) > 1 else 0)
        for count in [len(going), *(1 << power for power in fewer)]:
            sampler.recorded(reader.rehearse(count))
    for drawn in range(1, max(limits, default=0) + 1):
        pairs = list(zip(going, sampler.draw(logits, going)))
        yield pairs
        pairs = [(sequence, token) for sequence, token in pairs if token not in stops and drawn < limits[sequence]]
        if not pairs:
            return
        going, logits = [sequence for sequence, _ in pairs], reader.step(pairs)
