"""Vocabularies: a tokenizer.json, RWKV World's, or bytes."""

import ast
import codecs
import functools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

_LINE = re.compile(r"""(\d+)\s+(b?(['"]).*\3)\s+(\d+)""")
_END_MARKS = ("<|endoftext|>", "<|rwkv_tokenizer_end_of_text|>", "</s>")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"

_Entry = tuple[str, int, bytes]
"""Where a file has it, a token, and its piece."""


class Vocabulary(Protocol):
    end: int | None
    """The token that ends a text."""

    def encode(self, text: str, start: bool = False) -> list[int]:
        """With `start`, after any token that texts begin with."""

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens`, which follow `prompt`, as they come and in whole characters. None is left out."""


class Pieces:
    """Tokens that stand for runs of UTF-8. A text is cut into the longest that fit, from its start."""

    def __init__(self, pieces: dict[int, bytes], end: int | None, name: str) -> None:
        self.end, self._name = end, name
        self._pieces = pieces if end is None else pieces | {end: _END_MARKS[0].encode()}
        self._tokens = {piece: token for token, piece in pieces.items()}
        self._longest = max(map(len, self._tokens))

    def encode(self, text: str, start: bool = False) -> list[int]:
        data, at, tokens = text.encode(errors="surrogateescape"), 0, []
        while at < len(data):
            runs = (data[at : at + length] for length in range(self._longest, 0, -1))
            if (piece := next((run for run in runs if run in self._tokens), None)) is None:
                raise ValueError(f"the vocabulary has no token for byte {data[at]:#04x} of the prompt")
            tokens.append(self._tokens[piece])
            at += len(piece)
        return tokens

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        return codecs.iterdecode(map(self._piece, tokens), "utf-8", "replace")

    def _piece(self, token: int) -> bytes:
        if token not in self._pieces:
            raise _lacking(self._name, token)
        return self._pieces[token]


class Described:
    """A tokenizer of the `tokenizers` package."""

    def __init__(self, tokenizer: Any, name: str, adds_start: bool = True) -> None:
        self._tokenizer, self._name, self._adds_start = tokenizer, name, adds_start
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.end = next((token for token in map(self._tokenizer.token_to_id, _END_MARKS) if token is not None), None)

    def token_of(self, piece: str) -> int | None:
        return self._tokenizer.token_to_id(piece)

    def encode(self, text: str, start: bool = False) -> list[int]:
        whole = text.encode(errors="replace").decode()
        return self._tokenizer.encode(whole, add_special_tokens=start and self._adds_start).ids

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=False)
        # A text's first token may lose its space. A letter stands for what came before: the real tokens may be bytes,
        # and one unfinished character spoils the whole run of them.
        letter = self.encode("a")[-1:]
        context = letter if prompt else []
        pending: list[int] = []
        for token in tokens:
            if not 0 <= token < 2**32 or self._tokenizer.id_to_token(token) is None:
                raise _lacking(self._name, token)
            pending.append(token)
            text = decode(context + pending)[len(decode(context)) :]
            if text and not text.endswith(_UNFINISHED):
                yield text
                context, pending = letter, []
        yield decode(context + pending)[len(decode(context)) :]


def package(name: str) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError(f"{name} needs the tokenizers package: pip install 'tokenizers<1'") from error
    if not hasattr(tokenizers.Tokenizer, "token_to_id"):
        raise ImportError(f"{name} needs an earlier release of the tokenizers package: pip install 'tokenizers<1'")
    return tokenizers


def described(description: str, name: str, adds_start: bool = True) -> Described:
    """From the text of a tokenizer.json."""
    reader = package(name).Tokenizer
    try:
        return Described(reader.from_str(description), name, adds_start)
    except Exception as error:  # The library raises nothing more particular.
        raise ValueError(f"{name} is not a tokenizer.json: {error}") from None


def text_of(data: bytes, name: str, expected: str = "") -> str:
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{name} is not UTF-8{expected} ({error})") from None


def of_bytes() -> Vocabulary:
    return Pieces({byte: bytes([byte]) for byte in range(256)}, None, "the vocabulary of bytes")


def read(path: Path) -> Vocabulary:
    """A tokenizer.json, or an RWKV World vocabulary as text or as web-rwkv's JSON."""
    text = text_of(path.read_bytes(), str(path), ", expected a tokenizer.json or a World vocabulary")
    if text.lstrip().startswith("{"):
        try:
            members = json.loads(text, object_pairs_hook=tuple)  # A dict would hide a token that is given twice.
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if isinstance(dict(members).get("model"), tuple):
            return described(text, str(path), adds_start=False)
        entries = [_member(key, value, f"{path}, entry {number},") for number, (key, value) in enumerate(members, 1)]
    else:
        # Not `splitlines`, which also cuts at characters that tokens hold.
        lines = enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), 1)
        entries = [_line(line, f"{path}, line {number},") for number, line in lines if line]
    pieces: dict[int, bytes] = {}
    for subject, token, piece in entries:
        if pieces.setdefault(token, piece) != piece:
            raise ValueError(f"{subject} gives token {token} again, expected each once")
    if not pieces:
        raise ValueError(f"{path} is empty, expected a tokenizer.json or a World vocabulary")
    return Pieces(pieces, None if 0 in pieces else 0, str(path))


def _member(key: str, value: Any, subject: str) -> _Entry:
    try:
        piece = value.encode() if isinstance(value, str) else bytes(value) if isinstance(value, list) else None
    except (ValueError, TypeError):
        piece = None
    if not (key.isdecimal() and piece):
        raise ValueError(
            f"{subject} is {key[:30]!r}: {value!r:.30}, expected a token's number with its text or a list of its "
            "bytes, as web-rwkv has them; or a tokenizer.json"
        )
    return subject, int(key), piece


def _line(line: str, subject: str) -> _Entry:
    match = _LINE.fullmatch(line)
    try:
        literal = match and ast.literal_eval(match[2])
        piece = literal.encode() if isinstance(literal, str) else literal
    except (SyntaxError, ValueError, TypeError, RecursionError):
        piece = None
    if not (match and isinstance(piece, bytes) and 0 < len(piece) == int(match[4])):
        raise ValueError(f"{subject} is {line[:60]!r}, expected a number, a quoted token and its length in bytes")
    return subject, int(match[1]), piece


def _lacking(name: str, token: int) -> ValueError:
    return ValueError(f"there is token {token}, which {name} lacks, expected the tokenizer of the model that wrote it")
