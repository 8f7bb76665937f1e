"""`State`: what a model remembers of each sequence."""

import math
from collections.abc import Iterable
from typing import NoReturn

import numpy as np

import nkern as nk
from nkern.errors import ShapeError
from nkern.rwkv import checks
from nkern.rwkv.layers import LayerState
from nkern.rwkv.network import Decoder, Network

_NO_EXPONENT = -1e30  # Version 4's running maximum, before the first token.


class State:
    """Float32 memory on the model's device, with a slot for each sequence. `Model.new_state` makes one.

    `len(state)` is the number of slots.
    """

    def __init__(self, network: Network, slots: int) -> None:
        width, memory = network.geometry.width, network.geometry.memory
        start = np.zeros((1, 2 * width + math.prod(memory)), np.float32)
        if network.geometry.version == 4:
            start[:, -memory[-1] :] = _NO_EXPONENT
        self._network, self._slots, self._start = network, slots, nk.asarray(start, device=network.device)
        # An array for each layer, as WebGPU limits their size. The extra slot is the decoder's.
        every = nk.zeros(slots + 1, dtype="int32", device=network.device)
        self._arrays = [nk.take(self._start, every) for _ in range(network.geometry.layers)]
        self._layers = [
            LayerState(array[:, :width], array[:, width : 2 * width], array[:, 2 * width :].reshape(-1, *memory))
            for array in self._arrays
        ]
        self._decoder = Decoder(network, self._layers)

    def __len__(self) -> int:
        return self._slots

    def __repr__(self) -> str:
        return f"State(slots={self._slots}, device={self._network.device!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled or copied; move its slots with get and set")

    def reset(self, slots: int | Iterable[int] | None = None) -> None:
        """Make these slots, by default all, ready for new sequences."""
        for slot in range(len(self)) if slots is None else checks.slots("State.reset: slots", slots, len(self)):
            for array in self._arrays:
                nk.copy(self._start[0], out=array[slot])

    def copy(self, src: int, dst: int) -> None:
        """Let slot `dst` go on from where slot `src` is."""
        src, dst = self._slot("State.copy: src", src), self._slot("State.copy: dst", dst)
        for array in self._arrays:
            nk.copy(array[src], out=array[dst])

    def get(self, slot: int) -> np.ndarray:
        """A copy of one slot, with a row for each layer. It suits the same checkpoint on any device, in any dtype."""
        slot = self._slot("State.get: slot", slot)
        return np.stack([nk.to_numpy(array[slot]) for array in self._arrays])

    def set(self, slot: int, saved: np.ndarray) -> None:
        """Put back what `get` returned."""
        slot, host = self._slot("State.set: slot", slot), nk.to_numpy(nk.asarray(saved, dtype="float32"))
        if host.shape != (shape := (len(self._arrays), self._start.size)):
            raise ShapeError(f"State.set: saved has shape {host.shape}, expected {shape} as State.get returns")
        for array, row in zip(self._arrays, host):
            nk.copy(row, out=array[slot])

    def _slot(self, subject: str, slot: int) -> int:
        return checks.slots(subject, checks.count(subject, slot), len(self))[0]
