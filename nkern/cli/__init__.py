"""The `nkern` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import nkern
from nkern.cli import bench, info
from nkern.core import display, registry
from nkern.ops.quantize import QUANTIZERS

DTYPES = ("bfloat16", "float16", "float32")
"""Those that every target has."""

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_INTERRUPTED = 130  # What a shell reports for Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "info":
            info.run()
            return 0
        if arguments.command == "generate":
            return _generate(arguments)
        names = [arguments.device] if arguments.device is not None else nkern.devices()
        return 0 if bench.run([registry.resolve(name) for name in names], arguments.dtype) else 1
    except (nkern.NkernError, MemoryError) as error:
        return _failed(error)
    except KeyboardInterrupt:
        display.progress("")
        return _INTERRUPTED


def _generate(arguments: argparse.Namespace) -> int:
    from nkern.cli import generate

    try:
        generate.run(arguments)
    except BrokenPipeError:  # The reader has had enough. Python would complain when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        return _failed(error)
    return 0


def _failed(error: Exception) -> int:
    display.progress("")
    print(f"nkern: {error}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nkern", description="Fused neural-network kernels: CPU, CUDA and WebGPU.")
    parser.add_argument("--version", action="version", version=f"nkern {nkern.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the devices and versions, and what to install for a missing target")
    timing = commands.add_parser(
        "bench",
        help="check and time a transformer's ops on each device",
        description="Check a transformer's ops against the float64 reference, and time them. GB/s counts the least "
        "bytes that an op must read and write; the share compares that with a plain copy on the same device.",
    )
    timing.add_argument("--device", help="cpu, cuda, cuda:N or webgpu (default: each one found)")
    timing.add_argument("--dtype", choices=DTYPES, default=DTYPES[0], help="default: %(default)s")
    writing = commands.add_parser(
        "generate",
        help="continue a prompt, or chat, with a language model",
        description="Print a prompt, and then a model's continuation as it is written. With no prompt, hold a "
        "conversation, with a message on each line of the input.",
    )
    _add_generate_arguments(writing)
    return parser


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        nargs="?",
        default=_DEFAULT_MODEL,
        help="a transformers folder, a .gguf file, an RWKV checkpoint or a saved model; or OWNER/REPOSITORY or "
        "OWNER/REPOSITORY/FILE on Hugging Face (default: %(default)s)",
    )
    add("file", metavar="FILE", nargs="?", help="a file's name, if MODEL is only OWNER/REPOSITORY")
    add("--prompt", help="the text to continue, or with --chat the first message")
    add("--chat", action="store_true", help="hold a conversation by the model's template (default: without --prompt)")
    add("--system", metavar="TEXT", help="a conversation's system message")
    add(
        "--tokenizer",
        help="another model, a tokenizer.json, or the RWKV World vocabulary as text or JSON, named like MODEL; or "
        "'bytes' (default: the model's own, or bytes for an RWKV of 256 tokens)",
    )
    add("--device", help="cpu, cuda, cuda:N or webgpu (default: CUDA, or else another GPU, or else the CPU)")
    add("--dtype", choices=DTYPES, help="default: the file's")
    add("--quantize", choices=QUANTIZERS, help="for the large matrices of each layer")
    add("--max-new-tokens", type=int, default=200, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, always the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from so many of the likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, help="draw from the likeliest tokens that make up this share (default: 1)")
    add("--min-p", type=float, default=0.0, help="draw from tokens with this share of the best chance (default: 0)")
    add("--presence-penalty", type=float, default=0.0, metavar="X", help="taken from a drawn token's logit once")
    add("--frequency-penalty", type=float, default=0.0, metavar="X", help="taken from it each time that it is drawn")
    add("--seed", type=int, help="default: a new one each time")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this string; it may be repeated")
    add("--stop-tokens", type=int, nargs="*", metavar="TOKEN", help="default: those that end the model's texts")
    add("--group-norm-eps", type=float, metavar="EPS", help="for RWKV (default: 64e-5)")
