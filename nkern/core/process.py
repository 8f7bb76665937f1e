"""Keeps Ctrl-C and forks out of work that must not be left half done."""

import contextlib
import functools
import gc
import importlib
import logging  # noqa: F401  Its fork hook must precede ours, or a fork would hold its lock while Numba needs it.
import os
import signal
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

FIRST_PROCESS = os.getpid()
"""The process that imported nkern. Any other is a forked child, which has lost its parent's threads."""

_loading = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


@contextlib.contextmanager
def defer_sigint() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. A second one is not held."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    held: list[Any] = []

    def hold(*arrival: Any) -> None:
        held.extend(arrival)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Numba makes millions of objects, and collecting as it goes would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def compile_lock() -> Iterator[None]:
    """For an import or a compilation, which a fork waits for: the child would inherit its locks but not its thread.

    An interrupted import of Numba can never be finished, and LLVM's callbacks swallow an interrupt.
    """
    with _loading, defer_sigint(), _uncollected():
        yield


@functools.cache
@compile_lock()
def imported(module: str) -> ModuleType:
    return importlib.import_module(module)
