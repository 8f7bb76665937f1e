"""`Model`: what a user calls, with the checks of its arguments."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import nkern as nk
from nkern.core.dtypes import DType
from nkern.dispatch.graph import compile_together
from nkern.errors import ShapeError, kind_of
from nkern.models import checks
from nkern.models.files import saved
from nkern.models.files.tensors import Held, Source
from nkern.models.generation import Pairs, rounds
from nkern.models.memory import Memory, Transaction
from nkern.models.network import Network
from nkern.models.sampling import Options, Sampler
from nkern.models.state import State

Prompts = Iterable[Iterable[int]]
Slots = Iterable[int] | None


class Model:
    """A language model on one device. `load` makes one.

    Prompt number i goes on from `slots[i]` of `state`, by default slot i, and leaves its own state there. Other slots
    are untouched. With no `state`, every prompt starts afresh.
    """

    def __init__(
        self, source: Source, network: Network, memory_of: Callable[[Any, int], Memory], built: Callable[..., "Model"]
    ) -> None:
        """`built` is the function that makes it of its source."""
        self._source = replace(source, open=partial(Held, network.kept), dtype=network.dtype.name)
        self._network, self._memory_of, self._built, self._has_generated = network, memory_of, built, False
        self.vocab_size: int = network.vocabulary
        self.context_length: int | None = network.context
        self.device: str = network.device
        self.dtype: DType = network.dtype

    def __repr__(self) -> str:
        return f"Model({self._network.description}, {self.vocab_size} tokens, {self.dtype} on {self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._built, (self._source, self.device, None, None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as it is, quantised or not, and any tokenizer, to one safetensors file that `load` reads.

        A file that is already there stays whole if saving fails.
        """
        checks.not_recording("save")
        saved.write(os.fsdecode(path), self._source, self._network.kept)

    def new_state(self, slots: int = 1) -> State:
        """Room for this many sequences, each at its start."""
        slots = checks.count("new_state: slots", slots)
        with checks.unrecorded():
            return State(self._memory_of(self._network, slots), slots)

    def forward(
        self, prompts: Prompts, state: State | None = None, slots: Slots = None, all_logits: bool = False
    ) -> nk.Array:
        """Feed prompts of any lengths, and return float32 logits on the model's device.

        They are (sequences, vocab), after each prompt's last token; or with `all_logits`, (tokens, vocab).
        """
        checks.not_recording("forward")
        fed, state, slots = self._batch("forward", prompts, state, slots, all_logits)
        return state._memory.forward("forward", fed, slots, all_logits)

    def generate(
        self, prompts: Prompts, max_new_tokens: int = 40, temperature: float = 0.0, top_p: float = 1.0,
        seed: int | None = None, stop_tokens: Iterable[int] = (), state: State | None = None, slots: Slots = None,
        *, top_k: int | None = None, min_p: float = 0.0, presence_penalty: float = 0.0, frequency_penalty: float = 0.0,
    ) -> list[list[int]]:  # fmt: skip
        """The new tokens of each prompt, drawn as by `nkern.sample`. A stop token ends its list, and is part of it.

        A list also ends when the model's context is full. A token that this call has drawn n times for a prompt has
        its logit lowered by `presence_penalty + n * frequency_penalty`.

        A slot is left having read all but the last of its new tokens, so that token is the prompt to go on with.
        After an exception, such as `FloatingPointError` for logits that are not finite, the slots are as they were.
        """
        options = Options(temperature, top_p, seed, top_k, min_p, presence_penalty, frequency_penalty)
        count, transaction, drawn = self._start("generate", prompts, state, slots, max_new_tokens, stop_tokens, options)
        found: list[list[int]] = [[] for _ in range(count)]
        try:
            for sequence, token in itertools.chain.from_iterable(drawn):
                found[sequence].append(token)
        except MemoryError:
            transaction.abandon()
            raise
        transaction.commit()
        return found

    def stream(
        self, prompts: Prompts, max_new_tokens: int = 40, temperature: float = 0.0, top_p: float = 1.0,
        seed: int | None = None, stop_tokens: Iterable[int] = (), state: State | None = None, slots: Slots = None,
        *, top_k: int | None = None, min_p: float = 0.0, presence_penalty: float = 0.0, frequency_penalty: float = 0.0,
    ) -> Iterator[tuple[int, int]]:  # fmt: skip
        """`generate`, as pairs of a prompt's number and its next token, as soon as each is drawn.

        At every moment, and however the stream ends, a slot has read all but the last token returned for it; before
        the first, it is as it was. Once a sequence's last token has come, its slot is free for other calls.
        """
        options = Options(temperature, top_p, seed, top_k, min_p, presence_penalty, frequency_penalty)
        _, transaction, drawn = self._start("stream", prompts, state, slots, max_new_tokens, stop_tokens, options)
        return transaction.committing(drawn)

    def _start(
        self, op: str, prompts: Prompts, state: State | None, slots: Slots, max_new_tokens: int,
        stop_tokens: Iterable[int], options: Options,
    ) -> tuple[int, Transaction, Iterator[Pairs]]:  # fmt: skip
        checks.not_recording(op)
        steps = checks.count(f"{op}: max_new_tokens", max_new_tokens)
        options = options.checked({name: f"{op}: {name}" for name in options._fields})
        stops = set(checks.tokens(f"{op}: stop_tokens", stop_tokens, self.vocab_size).tolist())
        fed, used, slots = self._batch(op, prompts, state, slots, may_be_empty=False)
        transaction = Transaction(op, used._memory, slots, private=state is None)
        transaction.rooms(fed)  # A stream refuses a long prompt at once too.
        sampler = Sampler(op, len(fed), options, self._network)
        if fed and steps > 1 and not self._has_generated:
            self._compile(op, fed, sampler)
        return len(fed), transaction, rounds(transaction, sampler, fed, steps, stops)

    def _compile(self, op: str, prompts: list[np.ndarray], sampler: Sampler) -> None:
        """All that generation takes, at once. If memory is short for that, each kernel compiles when it is reached."""
        self._has_generated = True

        def calls() -> None:
            sampler.launch(self._memory_of(self._network, len(prompts)).run_through(op, prompts))

        with contextlib.suppress(MemoryError):
            compile_together(self.device, calls)

    def _batch(
        self, op: str, prompts: Prompts, state: State | None, slots: Slots, may_be_empty: bool
    ) -> tuple[list[np.ndarray], State, list[int]]:
        fed = checks.prompts(f"{op}: prompts", prompts, self.vocab_size, may_be_empty)
        state = self.new_state(len(fed)) if state is None else state
        if not isinstance(state, State):
            raise TypeError(f"{op}: state is {kind_of(state)}, expected a State from new_state")
        if state._memory.network is not self._network:
            raise ValueError(f"{op}: state is another model's, expected one from this model's new_state")
        if slots is None and len(fed) > len(state):
            raise ShapeError(f"{op}: prompts has {len(fed)} entries, expected at most the state's {len(state)} slots")
        chosen = checks.slots(f"{op}: slots", range(len(fed)) if slots is None else slots, len(state))
        if len(chosen) != len(fed):
            raise ShapeError(f"{op}: slots has {len(chosen)} entries, expected {len(fed)} like prompts")
        if len(set(chosen)) < len(chosen):
            raise ValueError(
                f"{op}: slots holds {max(chosen, key=chosen.count)} more than once, expected distinct slots"
            )
        return fed, state, chosen
