"""`State`: what a model remembers of each sequence."""

from collections.abc import Iterable
from typing import NoReturn

import numpy as np

import nkern as nk
from nkern.models import checks
from nkern.models.memory import Memory


class State:
    """Memory on the model's device, with a slot for each sequence. `Model.new_state` makes one.

    `len(state)` is the number of slots.
    """

    def __init__(self, memory: Memory, slots: int) -> None:
        self._memory, self._slots = memory, slots

    def __len__(self) -> int:
        return self._slots

    def __repr__(self) -> str:
        return f"State(slots={self._slots}, device={self._memory.network.device!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled or copied; move its slots with get and set")

    def reset(self, slots: int | Iterable[int] | None = None) -> None:
        """Make these slots, by default all, ready for new sequences."""
        checks.not_recording("State.reset")
        for slot in range(len(self)) if slots is None else checks.slots("State.reset: slots", slots, len(self)):
            self._memory.reset(slot)

    def copy(self, src: int, dst: int) -> None:
        """Let slot `dst` go on from where slot `src` is. A transformer's slots share their full pages."""
        checks.not_recording("State.copy")
        src, dst = self._slot("State.copy: src", src), self._slot("State.copy: dst", dst)
        self._memory.copy("State.copy", src, dst)

    def get(self, slot: int) -> np.ndarray:
        """A float32 copy of one slot, layer by layer. It suits the same checkpoint on any device, in any dtype."""
        checks.not_recording("State.get")
        return self._memory.get("State.get", self._slot("State.get: slot", slot))

    def set(self, slot: int, saved: np.ndarray) -> None:
        """Put back what `get` returned."""
        checks.not_recording("State.set")
        slot, host = self._slot("State.set: slot", slot), nk.to_numpy(nk.asarray(saved, dtype="float32"))
        self._memory.set("State.set", slot, host)

    def _slot(self, subject: str, slot: int) -> int:
        return checks.slots(subject, checks.count(subject, slot), len(self))[0]
