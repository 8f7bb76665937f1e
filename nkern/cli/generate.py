"""`nkern generate`: an RWKV model's text, as it is written."""

import argparse
import io
import itertools
import re
import sys
from pathlib import Path

from nkern import rwkv
from nkern.cli import vocabularies
from nkern.core import registry
from nkern.rwkv import checks
from nkern.rwkv.files import Checkpoint

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)[/:](.+)")
_BYTE_TOKENS = 256


def run(arguments: argparse.Namespace) -> None:
    """Whatever can be refused is refused before the model is fetched or loaded."""
    device = registry.resolve(arguments.device).name
    checks.count("--max-new-tokens", arguments.max_new_tokens)
    checks.number("--temperature", arguments.temperature)
    checks.number("--top-p", arguments.top_p, 1)
    named = arguments.tokenizer not in (None, "bytes")
    vocabulary = vocabularies.read(located(arguments.tokenizer)) if named else vocabularies.of_bytes()
    prompt = vocabulary.encode(arguments.prompt)
    ends = [] if vocabulary.end is None else [vocabulary.end]
    if not prompt and not ends:
        raise ValueError("--prompt is empty, expected some text, as this vocabulary has no token to start from")

    path = located(arguments.model) if arguments.file is None else _fetched(arguments.model, arguments.file)
    if arguments.tokenizer is None and (size := _vocabulary_size(path)) > _BYTE_TOKENS:
        raise ValueError(
            f"{path} has {size} tokens, so it needs --tokenizer: rwkv_vocab_v20230424.txt for a World or G1 model, "
            "or the model's tokenizer.json"
        )
    model = rwkv.load(
        path, device=device, dtype=arguments.dtype, quantize=arguments.quantize, group_norm_eps=arguments.group_norm_eps
    )
    stops = arguments.stop_tokens if arguments.stop_tokens is not None else ends
    options = arguments.max_new_tokens, arguments.temperature, arguments.top_p, arguments.seed, stops
    tokens = (token for _, token in model.stream([prompt or ends], *options) if token not in stops)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        for text in itertools.chain([arguments.prompt], vocabulary.decode(prompt, tokens)):
            print(text, end="", flush=True)
    finally:  # An error's message gets a line of its own.
        print(flush=True)


def located(name: str) -> Path:
    """A file, or "OWNER/REPOSITORY/FILE" on Hugging Face. A slip in a local path is not taken for the latter."""
    path, match = Path(name).expanduser(), _ON_THE_HUB.fullmatch(name)
    if path.exists():
        return path
    if not match or Path(path.parts[0]).exists():
        raise FileNotFoundError(f"{name} does not exist, expected a file, or OWNER/REPOSITORY/FILE on Hugging Face")
    return _fetched(match[1], match[2])


def _fetched(repository: str, file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ImportError(f"fetching {file} from {repository} needs a package: pip install huggingface_hub") from error
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # Its errors and those of its HTTP client share no base.
        reason = " ".join(str(error).split())
        raise OSError(f"cannot fetch {file} from the Hugging Face repository {repository}: {reason}") from error


def _vocabulary_size(path: Path) -> int:
    return (Checkpoint(str(path)).shapes.get("emb.weight") or (0,))[0]
