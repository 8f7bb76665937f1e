"""A state's slots, and how one that has read ahead of its caller is rolled back.

A batch steps as one, but its tokens are returned one by one. So generation backs a slot up now and then, logs the
tokens that it reads, and commits them as it returns their successors. Whoever next uses a slot with uncommitted tokens
gets it rebuilt from the backup. That holds at every moment, so nothing has to run when a stream ends.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import nkern as nk
from nkern.models import checks, moves
from nkern.models.generation import Pairs
from nkern.models.graphs import DecodeGraphs, Recording, Step
from nkern.models.network import Network

BACKUP_TOKENS = 128
"""A recurrence's backup costs less than a step, and its rollback reads at most this many tokens again, as a prompt."""


@dataclass
class Log:
    """The tokens that a slot has read, or begun to read, since its backup. The first `committed` of them count."""

    tokens: list[int] = field(default_factory=list)
    committed: int = 0

    @property
    def is_ahead(self) -> bool:
        return self.committed < len(self.tokens)


class Memory(ABC):
    """For arguments that have been checked. `op` names the call in messages.

    `get` and `copy` see a slot without its uncommitted tokens, and do not disturb a stream that has it.
    """

    def __init__(self, network: Network) -> None:
        self.network, self._graphs = network, DecodeGraphs(network)
        self.logs: dict[int, Log] = {}
        self._half_written: set[int] = set()

    @abstractmethod
    def reset(self, slot: int) -> None: ...

    @abstractmethod
    def copy(self, op: str, src: int, dst: int) -> None: ...

    @abstractmethod
    def get(self, op: str, slot: int) -> np.ndarray: ...

    @abstractmethod
    def set(self, op: str, slot: int, saved: np.ndarray) -> None: ...

    @abstractmethod
    def forward(self, op: str, prompts: list[np.ndarray], slots: list[int], all_logits: bool) -> nk.Array: ...

    @abstractmethod
    def back_up(self, slots: list[int]) -> None: ...

    @abstractmethod
    def _roll_back(self, slot: int, log: Log) -> None: ...

    @abstractmethod
    def _batch_of(self, tokens: np.ndarray, lengths: np.ndarray, slots: np.ndarray) -> Any: ...

    @abstractmethod
    def _step_of(self, rows: int) -> Step: ...

    def room(self, slot: int) -> int | None:
        """How many more tokens it can read, if there is a limit."""
        return None

    def reserve(self, op: str, slots: list[int], counts: list[int]) -> None:  # noqa: B027
        """Find memory for so many more tokens in each, or raise MemoryError."""

    def claim(self, op: str, slots: list[int]) -> None:
        """Take these slots from any stream that has them, without the tokens that it has not committed."""
        self._refuse_half_written(op, slots)
        for slot in slots:
            if log := self._ahead(slot):
                self._roll_back(slot, log)
            self.logs.pop(slot, None)

    def feed(self, prompts: list[np.ndarray], slots: list[int], all_logits: bool) -> nk.Array:
        if {len(prompt) for prompt in prompts} != {1}:
            return self.network.prefill(prompts, slots, self._batch_of, all_logits)
        logits = self.recording(len(slots)).replay(np.concatenate(prompts), slots)[: len(slots)]
        return moves.copy(logits, nk.empty(logits.shape, device=logits.device))

    def run_through(self, op: str, prompts: list[np.ndarray]) -> nk.Array:
        """The ops of a prefill and of a step, with no graph, in the first slots of a memory that is then dropped."""
        slots = list(range(len(prompts)))
        self.reserve(op, slots, list(map(len, prompts)))
        self.network.prefill(prompts, slots, self._batch_of, all_logits=False)
        return self.network.logits(self.network.hidden(self._step_of(len(slots)), None))

    def recording(self, count: int) -> Recording:
        return self._graphs.serving(count, self._step_of)

    def _ahead(self, slot: int) -> Log | None:
        return log if (log := self.logs.get(slot)) and log.is_ahead else None

    @contextlib.contextmanager
    def _writing(self, slots: list[int]) -> Iterator[None]:
        """For calls with no backup. An exception leaves the mark."""
        self._half_written.update(slots)
        for slot in slots:
            self.logs.pop(slot, None)
        yield
        self._half_written.difference_update(slots)

    def _refuse_half_written(self, op: str, slots: list[int]) -> None:
        if found := self._half_written.intersection(slots):
            raise RuntimeError(f"{op}: slot {min(found)} was left half written by an interrupted call; reset or set it")


class Transaction:
    """What one call reads into its slots. A `private` memory, which no caller sees, has no backup."""

    def __init__(self, op: str, memory: Memory, slots: list[int], private: bool) -> None:
        self._op, self._memory, self._slots, self._private = op, memory, slots, private
        self._logs: dict[int, Log] = {}

    def rooms(self, prompts: list[np.ndarray]) -> list[int | None]:
        """How many tokens each slot can read after its prompt, which must fit."""
        found = []
        for index, (prompt, slot) in enumerate(zip(prompts, self._slots)):
            if (room := self._memory.room(slot)) is not None and len(prompt) > room:
                raise ValueError(
                    f"{self._op}: prompts[{index}] has {len(prompt)} tokens, expected at most the {room} that slot "
                    f"{slot} has left of the model's context of {self._memory.network.context}"
                )
            found.append(room and room - len(prompt))
        return found

    def read(self, prompts: list[np.ndarray], all_logits: bool = False) -> nk.Array:
        checks.not_recording(self._op)
        self._begin(self._slots)
        self._memory.reserve(self._op, self._slots, list(map(len, prompts)))
        for slot, prompt in zip(self._slots, prompts):
            self._logs[slot].tokens += prompt.tolist()
        return self._memory.feed(prompts, self._slots, all_logits)

    def rehearse(self, count: int) -> nk.Array:
        return self._memory.recording(count).logits

    def step(self, pairs: Pairs) -> nk.Array:
        checks.not_recording(self._op)
        slots, tokens = [self._slots[sequence] for sequence, _ in pairs], [token for _, token in pairs]
        if max(self._log(slot).committed for slot in slots) >= BACKUP_TOKENS:
            self._begin(slots)
        self._memory.reserve(self._op, slots, [1] * len(slots))
        for slot, token in zip(slots, tokens):
            self._logs[slot].tokens.append(token)
        return self._memory.recording(len(slots)).replay(np.array(tokens, np.int32), slots)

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

    def abandon(self) -> None:
        """Roll back now, and not at the next use, so that other slots can have the memory."""
        self._memory.claim(self._op, self._slots)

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
