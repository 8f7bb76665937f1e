"""Compiles many kernels side by side. Numba takes one at a time, so other processes help, by way of the cache."""

import contextlib
import contextvars
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from nkern.cpu.runtime import compiler, threads
from nkern.jit.arguments import Signature

Wanted = tuple[Signature, int]
"""The arguments of `compiler.compiled`."""

_KERNELS_A_PROCESS = 3  # With fewer, importing Numba would take much of its time.
_MOST_PROCESSES = 6  # Each takes 300 MB.
_HELPER = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from nkern.cpu.runtime import compiler\n"
    "for wanted in pickle.load(sys.stdin.buffer): compiler.compiled(*wanted)"
)

_gathered: contextvars.ContextVar[dict[Wanted, None] | None] = contextvars.ContextVar("nkern_gathered", default=None)


def defers(wanted: Wanted) -> bool:
    """Whether a kernel that is being planned is to be compiled later, with others."""
    if (gathered := _gathered.get()) is not None:
        gathered[wanted] = None
    return gathered is not None


@contextlib.contextmanager
def gathering() -> Iterator[None]:
    """The helpers work back from the last kernel and this process from the first, so none waits for another.

    Whatever one has not stored when this process comes to it, for any reason, is compiled here.
    """
    gathered: dict[Wanted, None] = {}
    token = _gathered.set(gathered)
    try:
        yield
    finally:
        _gathered.reset(token)
    missing = [wanted for wanted in gathered if not compiler.path_of(wanted[0]).exists()]
    missing.sort(key=lambda wanted: wanted[0].tree[1].name)  # Kernels of one template share much of the work.
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")  # Not so if it is embedded.
    count = threads.worth(min(len(missing) // _KERNELS_A_PROCESS, _MOST_PROCESSES)) - 1 if is_python else 0
    with contextlib.ExitStack() as helpers:
        for number in range(count):
            with contextlib.suppress(OSError):
                helpers.enter_context(_helping(missing[::-1][number::count]))
        for wanted in (*missing, *gathered):
            compiler.compiled(*wanted)


@contextlib.contextmanager
def _helping(share: list[Wanted]) -> Iterator[None]:
    with tempfile.TemporaryFile() as given:
        pickle.dump([os.path.abspath(folder) for folder in sys.path], given)
        pickle.dump(share, given)
        given.seek(0)
        command = sys.executable, "-P", "-c", _HELPER
        helper = subprocess.Popen(command, stdin=given, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        helper.kill()
        helper.wait()
