"""`State`: what a model remembers of each sequence."""

from collections.abc import Iterable
from typing import NoReturn

import numpy as np

import nkern as nk
from nkern.errors import ShapeError
from nkern.rwkv import checks
from nkern.rwkv.memory import Memory
from nkern.rwkv.network import Network


class State:
    """Float32 memory on the model's device, with a slot for each sequence. `Model.new_state` makes one.

    `len(state)` is the number of slots.
    """

    def __init__(self, network: Network, slots: int) -> None:
        self._network, self._slots, self._memory = network, slots, Memory(network, slots)

    def __len__(self) -> int:
        return self._slots

    def __repr__(self) -> str:
        return f"State(slots={self._slots}, device={self._network.device!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled or copied; move its slots with get and set")

    def reset(self, slots: int | Iterable[int] | None = None) -> None:
        """Make these slots, by default all, ready for new sequences."""
        checks.not_recording("State.reset")
        for slot in range(len(self)) if slots is None else checks.slots("State.reset: slots", slots, len(self)):
            self._memory.write(slot, self._network.starts)

    def copy(self, src: int, dst: int) -> None:
        """Let slot `dst` go on from where slot `src` is."""
        checks.not_recording("State.copy")
        src, dst = self._slot("State.copy: src", src), self._slot("State.copy: dst", dst)
        self._memory.write(dst, self._memory.rows("State.copy", src))

    def get(self, slot: int) -> np.ndarray:
        """A copy of one slot, with a row for each layer. It suits the same checkpoint on any device, in any dtype."""
        checks.not_recording("State.get")
        slot = self._slot("State.get: slot", slot)
        return np.stack([nk.to_numpy(row) for row in self._memory.rows("State.get", slot)])

    def set(self, slot: int, saved: np.ndarray) -> None:
        """Put back what `get` returned."""
        checks.not_recording("State.set")
        slot, host = self._slot("State.set: slot", slot), nk.to_numpy(nk.asarray(saved, dtype="float32"))
        starts = self._network.starts
        if host.shape != (shape := (len(starts), starts[0].size)):
            raise ShapeError(f"State.set: saved has shape {host.shape}, expected {shape} as State.get returns")
        self._memory.write(slot, host)

    def _slot(self, subject: str, slot: int) -> int:
        return checks.slots(subject, checks.count(subject, slot), len(self))[0]
