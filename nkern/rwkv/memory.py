"""A state's arrays, and how a slot that has read ahead of its caller is rolled back.

A batch steps as one, but its tokens are returned one by one, and a recurrence cannot be run backwards. So generation
backs a slot up now and then, logs the tokens that it reads, and commits them as it returns their successors. Whoever
next uses a slot with uncommitted tokens gets it rebuilt from the backup. That holds at every moment, so nothing has to
run when a stream ends.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

import nkern as nk
from nkern.rwkv import checks
from nkern.rwkv.generation import Pairs
from nkern.rwkv.layers import LayerState
from nkern.rwkv.network import DecodeGraphs, Network

BACKUP_TOKENS = 128
"""A stream's backup costs less than a step, and a rollback reads at most this many tokens again, as a prompt."""


@dataclass
class Log:
    """The tokens that a slot has read, or begun to read, since its backup. The first `committed` of them count."""

    tokens: list[int] = field(default_factory=list)
    committed: int = 0

    @property
    def is_ahead(self) -> bool:
        return self.committed < len(self.tokens)


class Memory:
    """For arguments that have been checked. `op` names the call in messages."""

    def __init__(self, network: Network, slots: int) -> None:
        width, shape = network.config.width, network.config.memory
        self.network, self._spare = network, slots
        # An array for each layer, as WebGPU limits their size. The extra slot is scratch, here and for the decoder.
        every = nk.zeros(slots + 1, dtype="int32", device=network.device)
        self._arrays = [nk.take(start[None], every) for start in network.starts]
        self._layers = [
            LayerState(array[:, :width], array[:, width : 2 * width], array[:, 2 * width :].reshape(-1, *shape))
            for array in self._arrays
        ]
        self.decoder = DecodeGraphs(network, self._layers)
        self.logs: dict[int, Log] = {}
        self._backups: list[nk.Array] = []
        self._half_written: set[int] = set()

    def rows(self, op: str, slot: int) -> list[nk.Array]:
        """Each layer's, to be read at once. A stream that has the slot is not disturbed."""
        self._refuse_half_written(op, [slot])
        found = self._spare if self._roll_back(slot, self._spare) else slot
        return [array[found] for array in self._arrays]

    def write(self, slot: int, rows: Iterable[nk.Array | np.ndarray]) -> None:
        with self._writing([slot]):
            self.logs.pop(slot, None)
            for array, row in zip(self._arrays, rows):
                nk.copy(row, out=array[slot])

    def forward(self, op: str, prompts: list[np.ndarray], slots: list[int], all_logits: bool) -> nk.Array:
        self.claim(op, slots)
        with self._writing(slots):
            return self.feed(prompts, slots, all_logits)

    def claim(self, op: str, slots: list[int]) -> None:
        """Take these slots from any stream that has them, without the tokens that it has not committed."""
        self._refuse_half_written(op, slots)
        for slot in slots:
            self._roll_back(slot, slot)
            self.logs.pop(slot, None)

    def feed(self, prompts: list[np.ndarray], slots: list[int], all_logits: bool) -> nk.Array:
        if {len(prompt) for prompt in prompts} == {1}:
            return nk.copy(self.decoder.step(np.concatenate(prompts), slots))
        return self.network.read(prompts, slots, self._layers, all_logits)

    def back_up(self, slots: list[int]) -> None:
        self._backups = self._backups or [nk.empty(array.shape, device=array.device) for array in self._arrays]
        for _, run in itertools.groupby(enumerate(sorted(slots)), lambda pair: pair[1] - pair[0]):
            neighbours = [slot for _, slot in run]
            span = slice(neighbours[0], neighbours[-1] + 1)
            for array, backup in zip(self._arrays, self._backups):
                nk.copy(array[span], out=backup[span])

    def _roll_back(self, slot: int, destination: int) -> bool:
        """If `slot` has read ahead, rebuild in `destination` what it was before."""
        if not ((log := self.logs.get(slot)) and log.is_ahead):
            return False
        for array, backup in zip(self._arrays, self._backups):
            nk.copy(backup[slot], out=array[destination])
        if log.committed:
            self.network.read([np.array(log.tokens[: log.committed])], [destination], self._layers, all_logits=False)
        return True

    @contextlib.contextmanager
    def _writing(self, slots: list[int]) -> Iterator[None]:
        """For calls with no backup, which would slow a `forward` of one token. An exception leaves the mark."""
        self._half_written.update(slots)
        yield
        self._half_written.difference_update(slots)

    def _refuse_half_written(self, op: str, slots: list[int]) -> None:
        if found := self._half_written.intersection(slots):
            raise RuntimeError(f"{op}: slot {min(found)} was left half written by an interrupted call; reset or set it")


class Transaction:
    """What one `generate` or `stream` reads into its slots. A `private` memory, which no caller sees, has no backup."""

    def __init__(self, op: str, memory: Memory, slots: list[int], private: bool) -> None:
        self._op, self._memory, self._slots, self._private = op, memory, slots, private
        self._logs: dict[int, Log] = {}

    def read(self, prompts: list[np.ndarray]) -> nk.Array:
        checks.not_recording(self._op)
        self._begin(self._slots)
        for slot, prompt in zip(self._slots, prompts):
            self._logs[slot].tokens += prompt.tolist()
        return self._memory.feed(prompts, self._slots, all_logits=False)

    def step(self, pairs: Pairs, tokens: np.ndarray | nk.Array) -> nk.Array:
        checks.not_recording(self._op)
        slots = [self._slots[sequence] for sequence, _ in pairs]
        if max(self._log(slot).committed for slot in slots) >= BACKUP_TOKENS:
            self._begin(slots)
        for slot, (_, token) in zip(slots, pairs):
            self._logs[slot].tokens.append(token)
        return self._memory.decoder.step(tokens, slots)

    def committing(self, rounds: Iterator[Pairs]) -> Iterator[tuple[int, int]]:
        """Each pair, with its slot committed as it is returned."""
        for pair in itertools.chain.from_iterable(rounds):
            log = self._log(self._slots[pair[0]])
            log.committed = len(log.tokens)  # Python raises no KeyboardInterrupt between a store and a yield.
            yield pair
        self.commit()

    def commit(self) -> None:
        """Every slot, in one store."""
        logs = self._memory.logs
        self._memory.logs = {slot: log for slot, log in logs.items() if log is not self._logs.get(slot)}

    def _begin(self, slots: list[int]) -> None:
        self._memory.claim(self._op, slots)
        if not self._private:
            self._memory.back_up(slots)
        for slot in slots:
            self._memory.logs[slot] = self._logs[slot] = Log()

    def _log(self, slot: int) -> Log:
        if (log := self._logs[slot]) is not self._memory.logs.get(slot):
            raise RuntimeError(
                f"{self._op}: another call has written to slot {slot}, whose sequence had not finished; "
                "go on with the others in a new stream"
            )
        return log
