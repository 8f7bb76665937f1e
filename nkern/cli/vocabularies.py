"""Text to tokens and back, for `nkern generate`."""

import ast
import codecs
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

_ENTRY = re.compile(r"""(\d+)\s+(b?(['"]).*\3)\s+(\d+)""")
_END_MARKS = ("<|endoftext|>", "<|rwkv_tokenizer_end_of_text|>", "</s>")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Vocabulary(Protocol):
    end: int | None
    """The token that ends a text."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens`, which follow `prompt`, as they come and in whole characters."""


class Pieces:
    """Tokens that stand for runs of UTF-8. A text is cut into the longest that fit, from its start."""

    def __init__(self, pieces: dict[int, bytes], end: int | None) -> None:
        self._pieces, self.end = pieces, end
        self._tokens = {piece: token for token, piece in pieces.items()}
        self._longest = max(map(len, self._tokens))

    def encode(self, text: str) -> list[int]:
        data, start, tokens = text.encode(errors="surrogateescape"), 0, []
        while start < len(data):
            runs = (data[start : start + length] for length in range(self._longest, 0, -1))
            if (piece := next((run for run in runs if run in self._tokens), None)) is None:
                raise ValueError(f"the vocabulary has no token for byte {data[start]:#04x} of the prompt")
            tokens.append(self._tokens[piece])
            start += len(piece)
        return tokens

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        # A model's vocabulary is padded beyond the last piece.
        return codecs.iterdecode((self._pieces.get(token, b"") for token in tokens), "utf-8", "replace")


class Described:
    """A tokenizer.json."""

    def __init__(self, description: str, path: Path) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise ImportError(f"{path} needs the tokenizers package: pip install tokenizers") from error
        try:
            self._tokenizer = Tokenizer.from_str(description)
        except Exception as error:  # The library raises nothing more particular.
            raise ValueError(f"{path} is not a tokenizer.json: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.end = next((token for token in map(self._tokenizer.token_to_id, _END_MARKS) if token is not None), None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        decode, context = self._tokenizer.decode, prompt  # Whether a token starts with a space may depend on it.
        pending: list[int] = []
        for token in tokens:
            pending.append(token)
            text = decode(context + pending)[len(decode(context)) :]
            if text and not text.endswith(_UNFINISHED):
                yield text
                context, pending = pending, []
        yield decode(context + pending)[len(decode(context)) :]


def of_bytes() -> Vocabulary:
    return Pieces({byte: bytes([byte]) for byte in range(256)}, None)


def read(path: Path) -> Vocabulary:
    """A tokenizer.json, or an RWKV World vocabulary."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8, expected a tokenizer.json or a World vocabulary ({error})") from None
    if text.lstrip().startswith("{"):
        return Described(text, path)
    pieces: dict[int, bytes] = {}
    # Not `splitlines`, which also cuts at characters that tokens hold.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip():
            token, piece = _entry(line.strip(), f"{path}, line {number},")
            if pieces.setdefault(token, piece) != piece:
                raise ValueError(f"{path}, line {number}, gives token {token} again, expected each once")
    if not pieces:
        raise ValueError(f"{path} is empty, expected a tokenizer.json or a World vocabulary")
    return Pieces(pieces, None if 0 in pieces else 0)


def _entry(line: str, subject: str) -> tuple[int, bytes]:
    match = _ENTRY.fullmatch(line)
    try:
        literal = match and ast.literal_eval(match[2])
        piece = literal.encode() if isinstance(literal, str) else literal
    except (SyntaxError, ValueError, TypeError, RecursionError):
        piece = None
    if not (match and isinstance(piece, bytes) and 0 < len(piece) == int(match[4])):
        raise ValueError(f"{subject} is {line[:60]!r}, expected a number, a quoted token and its length in bytes")
    return int(match[1]), piece
