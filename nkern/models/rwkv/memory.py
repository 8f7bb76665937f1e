"""RWKV's state: a float32 row for each slot and layer. A recurrence cannot be run backwards, so a backup is a copy."""

import itertools
from collections.abc import Iterable

import numpy as np

import nkern as nk
from nkern.errors import ShapeError
from nkern.models import memory, moves
from nkern.models.rwkv.layers import Batch, LayerState
from nkern.models.rwkv.network import Network


class Memory(memory.Memory):
    def __init__(self, network: Network, slots: int) -> None:
        super().__init__(network)
        width, shape = network.config.width, network.config.memory
        self._starts, self._spare = network.starts, slots
        # An array for each layer, as WebGPU limits their size. The extra slot is scratch, here and for the graphs.
        self._arrays = [moves.repeated(start, slots + 1) for start in network.starts]
        self._layers = [
            LayerState(array[:, :width], array[:, width : 2 * width], array[:, 2 * width :].reshape(-1, *shape))
            for array in self._arrays
        ]
        self._backups: list[nk.Array] = []

    def reset(self, slot: int) -> None:
        self._write(slot, self._starts)

    def copy(self, op: str, src: int, dst: int) -> None:
        self._write(dst, self._rows(op, src))

    def get(self, op: str, slot: int) -> np.ndarray:
        return np.stack([nk.to_numpy(row) for row in self._rows(op, slot)])

    def set(self, op: str, slot: int, saved: np.ndarray) -> None:
        if saved.shape != (shape := (len(self._starts), self._starts[0].size)):
            raise ShapeError(f"{op}: saved has shape {saved.shape}, expected {shape} as State.get returns")
        self._write(slot, saved)

    def forward(self, op: str, prompts: list[np.ndarray], slots: list[int], all_logits: bool) -> nk.Array:
        """With no backup, which would slow a call of one token."""
        self.claim(op, slots)
        with self._writing(slots):
            return self.feed(prompts, slots, all_logits)

    def back_up(self, slots: list[int]) -> None:
        self._backups = self._backups or [nk.empty(array.shape, device=array.device) for array in self._arrays]
        for _, run in itertools.groupby(enumerate(sorted(slots)), lambda pair: pair[1] - pair[0]):
            neighbours = [slot for _, slot in run]
            span = slice(neighbours[0], neighbours[-1] + 1)
            for array, backup in zip(self._arrays, self._backups):
                moves.copy(array[span], backup[span])

    def _roll_back(self, slot: int, log: memory.Log) -> None:
        self._rebuild(slot, log, slot)

    def _batch_of(self, tokens: np.ndarray, lengths: np.ndarray, slots: np.ndarray) -> Batch:
        return Batch(nk.asarray(tokens, device=self.network.device), nk.Sequences(lengths, slots), self._layers)

    def _step_of(self, rows: int) -> "_Step":
        return _Step(rows, self._layers, self._spare, self.network.device)

    def _rows(self, op: str, slot: int) -> list[nk.Array]:
        """Each layer's, to be read at once."""
        self._refuse_half_written(op, [slot])
        if log := self._ahead(slot):
            self._rebuild(slot, log, self._spare)
        return [array[self._spare if log else slot] for array in self._arrays]

    def _write(self, slot: int, rows: Iterable[nk.Array | np.ndarray]) -> None:
        with self._writing([slot]):
            for array, row in zip(self._arrays, rows):
                moves.copy(row, array[slot])

    def _rebuild(self, slot: int, log: memory.Log, destination: int) -> None:
        for array, backup in zip(self._arrays, self._backups):
            moves.copy(backup[slot], array[destination])
        if log.committed:
            self.network.prefill([np.array(log.tokens[: log.committed])], [destination], self._batch_of, False)


class _Step(Batch):
    def __init__(self, rows: int, states: list[LayerState], spare: int, device: str) -> None:
        self._rows, self._spare, self._slots = rows, spare, list(range(rows))
        super().__init__(nk.zeros(rows, dtype="int32", device=device), nk.Sequences([1] * rows), states)

    def refill(self, tokens: np.ndarray, slots: list[int]) -> None:
        if slots != self._slots:
            self._slots = []  # An interrupted update must not pass for the old slots.
            self.seqs.update(*self._packing(slots))
            self._slots = list(slots)
        moves.upload(tokens, self.tokens)

    def _packing(self, slots: list[int]) -> tuple[list[int], list[int]]:
        """Always as many sequences as rows. The spare slot has all the rows left over, and the others are empty."""
        left = self._rows - len(slots)
        idle = [self._spare, *sorted(set(range(self._rows)) - set(slots))][:left]
        return [1] * len(slots) + [left, *[0] * left][:left], slots + idle
