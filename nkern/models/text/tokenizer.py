"""`Tokenizer`: a model's vocabulary, the tokens that end its texts, and its chat template."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nkern.errors import kind_of
from nkern.models import checks
from nkern.models.files.folders import parsed
from nkern.models.files.gguf import VOCABULARY
from nkern.models.files.tensors import Source
from nkern.models.text import chat, gguf, vocabularies


class Tokenizer:
    """Text to tokens and back. `load_tokenizer` makes one. `stop_tokens` are those that end a text or a reply."""

    def __init__(
        self, vocabulary: vocabularies.Vocabulary, name: str, stop_tokens: Sequence[int] = (),
        template: str | None = None, special_tokens: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        self._vocabulary, self._name, self._text, self._special = vocabulary, name, template, special_tokens or {}
        usual = [] if vocabulary.end is None else [vocabulary.end]
        self.stop_tokens: list[int] = list(dict.fromkeys(stop_tokens)) or usual

    def __repr__(self) -> str:
        return f"Tokenizer({self._name!r})"

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """With `start`, after any token that the model's texts begin with. Control tokens in `text` count as such."""
        if not isinstance(text, str):
            raise TypeError(f"encode: text is {kind_of(text)}, expected a str")
        return self._vocabulary.encode(text, start)

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.stream(checks.integers("decode: tokens", tokens)))

    def stream(self, tokens: Iterable[int], prompt: Iterable[int] = ()) -> Iterator[str]:
        """The text of `tokens`, which follow `prompt`, as they come and in whole characters."""
        return self._vocabulary.decode(list(prompt), tokens)

    def render(self, messages: chat.Messages, **variables: Any) -> str:
        """A conversation as the model's chat template writes it, up to where the model replies.

        Each message has a "role" and a "content". The template sees `variables` too, such as `enable_thinking`.
        """
        return self._template.render(messages, variables)

    def encode_chat(self, messages: chat.Messages, **variables: Any) -> list[int]:
        """The tokens of `render`. A template writes its own start token."""
        return self.encode(self.render(messages, **variables), start=False)

    @functools.cached_property
    def _template(self) -> chat.Template:
        if not isinstance(self._text, str):
            raise ValueError(f"{self._name} has no chat template, so it can only continue a prompt")
        return chat.Template(self._text, self._special, self._name)


def of_vocabulary(path: Path) -> Tokenizer:
    return Tokenizer(vocabularies.read(path), str(path))


def of_bytes() -> Tokenizer:
    return Tokenizer(vocabularies.of_bytes(), "the vocabulary of bytes")


def is_in(source: Source) -> bool:
    return VOCABULARY in source.text or "tokenizer.json" in source.text


def of_source(source: Source) -> Tokenizer:
    if not is_in(source):
        raise ValueError(f"{source.name} has no tokenizer.json and no vocabulary of its own")
    return _of_gguf(source) if VOCABULARY in source.text else _of_folder(source)


def _of_gguf(source: Source) -> Tokenizer:
    metadata, name = json.loads(source.text[VOCABULARY]), f"the vocabulary of {source.name}"
    package = vocabularies.package(name)
    try:
        vocabulary = vocabularies.Described(gguf.tokenizer_of(metadata, package), name)
        stops, special = gguf.stop_tokens(metadata), gguf.special_tokens(metadata)
    except Exception as error:  # The library raises nothing more particular.
        reason = f"it lacks tokenizer.{error.args[0]}" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} cannot be used: {reason}; name another tokenizer") from None
    return Tokenizer(vocabulary, source.name, stops, metadata.get("chat_template"), special)


def _of_folder(source: Source) -> Tokenizer:
    def settings(file: str) -> dict[str, Any]:
        return parsed(source.text.get(file, b"{}"), f"the {file} of {source.name}")

    name = f"the tokenizer.json of {source.name}"
    vocabulary = vocabularies.described(vocabularies.text_of(source.text["tokenizer.json"], name), name)
    given = settings("special_tokens_map.json") | settings("chat_template.json") | settings("tokenizer_config.json")
    marks = {key: mark.get("content") if isinstance(mark, dict) else mark for key, mark in given.items()}
    special = {key: mark for key, mark in marks.items() if key.endswith("_token") and isinstance(mark, str)}
    stops = []
    if "eos_token" in special:
        if (end := vocabulary.token_of(special["eos_token"])) is None:
            raise ValueError(f"{source.name} has eos_token = {special['eos_token']!r}, which its tokenizer.json lacks")
        stops.append(end)
    for ends in (each.get("eos_token_id") for each in (settings("generation_config.json"), source.settings)):
        listed = [] if ends is None else ends if isinstance(ends, list) else [ends]
        if any(type(end) is not int or end < 0 for end in listed):
            raise ValueError(f"{source.name} has eos_token_id = {ends!r}, expected a token or a list of them")
        stops += listed
    template = given.get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template")
    if "chat_template.jinja" in source.text:
        template = vocabularies.text_of(source.text["chat_template.jinja"], f"the chat_template.jinja of {source.name}")
    return Tokenizer(vocabulary, source.name, stops, template, special)
