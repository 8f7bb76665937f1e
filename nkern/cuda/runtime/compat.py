"""All that nkern takes from numba-cuda's private names. tests/targets/test_compat.py notices when one moves."""

import contextlib
import threading
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock

__all__ = ["global_compiler_lock", "row_stack", "targeting"]


@contextlib.contextmanager
def targeting(version: tuple[int, int]) -> Iterator[None]:
    """Numba asks the current GPU what to compile device functions for, even when it is told about the kernel."""
    original, thread = dispatcher.get_current_device, threading.get_ident()
    stand_in = SimpleNamespace(compute_capability=version)
    dispatcher.get_current_device = lambda: stand_in if threading.get_ident() == thread else original()
    try:
        yield
    finally:
        dispatcher.get_current_device = original


@contextlib.contextmanager
def row_stack() -> Iterator[None]:
    """numba-cuda 0.30 registers `np.row_stack` when it first compiles, and NumPy 2.5 has no such name."""
    missing = "row_stack" not in vars(np)
    if missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        if missing:
            del vars(np)["row_stack"]
