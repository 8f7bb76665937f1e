"""Tables, times and a progress line for the terminal."""

import sys
from collections.abc import Sequence


def table(lines: Sequence[Sequence[str]], gap: int = 2) -> str:
    """Aligned columns: the first to the left, and the rest to the right."""
    first, *rest = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        (name.ljust(first) + "".join(cell.rjust(width + gap) for cell, width in zip(cells, rest))).rstrip()
        for name, *cells in lines
    )


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def progress(message: str) -> None:
    """Say on stderr what is being waited for. On a terminal it replaces the last message, and "" clears it."""
    if sys.stderr.isatty():
        print(f"\r{message}\x1b[K", end="", file=sys.stderr, flush=True)
    elif message:
        print(message, file=sys.stderr, flush=True)
