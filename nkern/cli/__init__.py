"""The `nkern` command."""

import argparse
import sys
from collections.abc import Sequence

import nkern
from nkern import display, targets
from nkern.cli import bench, info

DTYPES = ("bfloat16", "float16", "float32")
"""Those that every target has."""

_INTERRUPTED = 130  # What a shell reports for Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "info":
            info.run()
            return 0
        names = [arguments.device] if arguments.device is not None else nkern.devices()
        return 0 if bench.run([targets.resolve(name) for name in names], arguments.dtype) else 1
    except (nkern.NkernError, MemoryError) as error:
        display.progress("")
        print(f"nkern: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        display.progress("")
        return _INTERRUPTED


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
    return parser
