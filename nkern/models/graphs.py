"""Feeds one token to each of some slots by replaying a graph."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

import nkern as nk
from nkern.core.strides import ceil_power
from nkern.models.network import Network


class Step(Protocol):
    """A batch of one token a row, whose arrays stay where they are."""

    def refill(self, tokens: np.ndarray, slots: list[int]) -> None:
        """The rows that these leave over must disturb no slot."""


class Recording:
    def __init__(self, network: Network, step: Step) -> None:
        self._step = step
        with nk.capture(network.device) as self._graph:
            self.logits = network.logits(network.hidden(step, None))

    def replay(self, tokens: np.ndarray, slots: list[int]) -> nk.Array:
        """The logits of every row, in memory that the next replay overwrites."""
        self._step.refill(tokens, slots)
        self._graph.replay()
        return self.logits


class DecodeGraphs:
    """A graph also serves fewer sequences than it has rows, down to half as many.

    So a batch whose sequences finish one by one is recorded only a few times.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._recordings: dict[int, Recording] = {}
        self._rows: dict[int, int] = {}
        """Both are by a power of two. This outlives `forget`, so that recording again compiles nothing."""

    def serving(self, count: int, step_of: Callable[[int], Step]) -> Recording:
        size = ceil_power(count)
        if count > self._rows.get(size, 0):
            self._recordings.pop(size, None)
            self._rows[size] = count
        if size not in self._recordings:
            self._recordings[size] = Recording(self._network, step_of(self._rows[size]))
        return self._recordings[size]

    def forget(self) -> None:
        """Before the arrays that the graphs use are replaced."""
        self._recordings.clear()
