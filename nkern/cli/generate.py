"""`nkern generate`: a model's text as it is written, or a conversation with it."""

import argparse
import contextlib
import io
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import nkern as nk
from nkern.core import cache, display, registry
from nkern.models import checks, loading
from nkern.models.files import sources
from nkern.models.files.hub import Repository
from nkern.models.files.tensors import Source
from nkern.models.sampling import Options
from nkern.models.text import tokenizer as tokenizers
from nkern.models.text.conversation import Conversation, Writing

_BYTE_TOKENS = 256


def run(arguments: argparse.Namespace) -> None:
    """Whatever can be refused is refused before the weights are fetched or loaded."""
    device = _fastest_device() if arguments.device is None else registry.resolve(arguments.device).name
    flags = {name: "--" + name.replace("_", "-") for name in Options._fields}
    options = Options(*(getattr(arguments, name) for name in flags)).checked(flags)._asdict()
    options["max_new_tokens"] = checks.count("--max-new-tokens", arguments.max_new_tokens)
    if "" in arguments.stop:
        raise ValueError("--stop is empty, expected some text")
    is_chat = arguments.chat or arguments.prompt is None or arguments.system is not None
    given = None if arguments.tokenizer is None else _named_tokenizer(arguments.tokenizer)
    source = _source(arguments)
    tokenizer = given or _own_tokenizer(source)
    options["stop_tokens"] = tokenizer.stop_tokens if arguments.stop_tokens is None else arguments.stop_tokens
    if is_chat:
        tokenizer.render([{"role": "user", "content": "Hello"}])
    elif not (prompt := tokenizer.encode(arguments.prompt) or tokenizer.stop_tokens[:1]):
        raise ValueError("--prompt is empty, expected some text, as this vocabulary has no token to start from")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    model = loading.built(source, device, arguments.dtype, arguments.quantize)
    if not is_chat:
        _print(arguments.prompt, partial(Writing, model, tokenizer, prompt, arguments.stop, **options), device)
        return
    conversation = Conversation(model, tokenizer, arguments.system, arguments.stop, **options)
    for message in itertools.chain([arguments.prompt] if arguments.prompt else [], _typed()):
        _print("", partial(conversation.reply, message), device)


def _fastest_device() -> str:
    """A WebGPU adapter that the CPU emulates is slower than the CPU."""
    for name in ("cuda", "webgpu"):
        with contextlib.suppress(nk.DeviceError):
            if not (device := registry.resolve(name)).is_software:
                return device.name
    return "cpu"


def _source(arguments: argparse.Namespace) -> Source:
    name = arguments.model if arguments.file is None else Repository(arguments.model).fetch_parts(arguments.file)
    source = sources.named(name)
    if arguments.group_norm_eps is None:
        return source
    if source.kind != "rwkv":
        raise ValueError(f"--group-norm-eps is for RWKV, which {source.name} is not")
    return replace(source, settings={"group_norm_eps": arguments.group_norm_eps})


def _named_tokenizer(name: str) -> tokenizers.Tokenizer:
    return tokenizers.of_bytes() if name == "bytes" else loading.load_tokenizer(name)


def _own_tokenizer(source: Source) -> tokenizers.Tokenizer:
    if tokenizers.is_in(source):
        return tokenizers.of_source(source)
    if source.kind != "rwkv":
        raise ValueError(f"{source.name} has no tokenizer.json and no vocabulary of its own, so it needs --tokenizer")
    if (size := (source.open().shapes.get("emb.weight") or (0,))[0]) > _BYTE_TOKENS:
        raise ValueError(
            f"{source.name} has {size} tokens, so it needs --tokenizer: rwkv_vocab_v20230424.txt for a World or G1 "
            "model, or the model's tokenizer.json"
        )
    return tokenizers.of_bytes()


def _typed() -> Iterator[str]:
    """A message for each line that is not empty."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _print(prompt: str, begun: Callable[[], Writing], device: str) -> None:
    with _showing_compilations():
        pieces = iter(writing := begun())
        first = next(pieces)
    try:
        for text in itertools.chain([prompt, first], pieces):
            print(text, end="", flush=True)
    finally:  # An error's message gets a line of its own.
        print(flush=True)
    count, times = len(writing.tokens), writing.times
    rate = f" at {(count - 1) / (times[-1] - times[0]):.1f} tokens a second" if count > 1 else ""
    print(f"{count} token{'s' * (count != 1)}{rate} on {device}", file=sys.stderr)


@contextlib.contextmanager
def _showing_compilations() -> Iterator[None]:
    """On a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    counts = itertools.count(1)
    display.progress("Reading the prompt")
    try:
        with cache.watched(lambda: display.progress(f"Compiling kernels, which are then kept: {next(counts)} done")):
            yield
    finally:
        display.progress("")
