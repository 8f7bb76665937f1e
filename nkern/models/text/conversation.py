"""A model's text as it is written, and a conversation in which nothing is read twice."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from nkern.models.model import Model
from nkern.models.text.tokenizer import Tokenizer


class Writing:
    """What follows one prompt, up to a stop token or a stop string. `options` are those of `Model.stream`."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str], **options: Any
    ) -> None:
        self.prompt, self._tokenizer, self._stops = prompt, tokenizer, stops
        self._pairs, self._stop_tokens = model.stream([prompt], **options), options["stop_tokens"]
        self.tokens: list[int] = []
        self.times: list[float] = []
        """When each was drawn."""
        self.text = ""
        """What has been given out."""

    def __iter__(self) -> Iterator[str]:
        """Text that may be the start of a stop string is held back until it is known not to be."""
        held = ""
        for piece in self._tokenizer.stream(self._drawn(), self.prompt):
            held += piece
            if found := [held.index(stop) for stop in self._stops if stop in held]:
                held = held[: min(found)]
                break
            doubts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops))
            sure = next(doubts, len(held))
            self.text += held[:sure]
            yield held[:sure]
            held = held[sure:]
        self.text += held
        yield held

    def _drawn(self) -> Iterator[int]:
        for _, token in self._pairs:
            self.tokens.append(token)
            self.times.append(time.perf_counter())
            if token not in self._stop_tokens:
                yield token


class Conversation:
    """The state keeps each reply as the model wrote it, even where the template would rewrite an old one."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, system: str | None, stops: Sequence[str], **options: Any
    ) -> None:
        self._model, self._tokenizer, self._stops = model, tokenizer, stops
        self._options: dict[str, Any] = options | {"state": model.new_state(1)}
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._last: Writing | None = None

    def reply(self, message: str) -> Writing:
        asked = {"role": "user", "content": message}
        if self._last is None:
            prompt = self._tokenizer.encode_chat([*self._messages, asked])
        else:
            prompt = self._after(self._last, asked)
            self._messages.append({"role": "assistant", "content": self._last.text})
        self._last = Writing(self._model, self._tokenizer, prompt, self._stops, **self._options)
        self._messages.append(asked)
        return self._last

    def _after(self, last: Writing, asked: dict[str, str]) -> list[int]:
        """The tokens from the end of the last reply to the start of the next. A mark in its place shows where it is."""
        mark = uuid.uuid4().hex
        whole = self._tokenizer.render([*self._messages, {"role": "assistant", "content": mark}, asked])
        if mark not in whole:
            raise ValueError("the chat template leaves the model's replies out, expected a whole conversation")
        # The slot has read all but the last token. The template writes a stop token itself.
        unread = itertools.filterfalse(self._options["stop_tokens"].__contains__, last.tokens[-1:])
        tokens = self._tokenizer.encode(whole.rpartition(mark)[2], start=False)
        return [*unread, *tokens]
