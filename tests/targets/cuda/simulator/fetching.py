"""The twin of `nkern.cuda.primitives.fetching`."""

import ctypes
import threading

import numpy as np

from nkern.cuda.params.hardware import HOPPER
from tests.targets.cuda.simulator.memory import check_bounds, move


def prefetch(cursor, nbytes):
    assert cursor.spec.value.capability == HOPPER, "a kernel for a GPU before Hopper used its way to fetch"
    if cursor.mask.flat[0] and nbytes > 0:
        check_bounds(cursor.address.flat[0], nbytes)


def prefetch_vectors(cursor):
    for address, is_wanted in np.broadcast(cursor.address, cursor.mask):
        if is_wanted:
            check_bounds(address, 1)


def prefetch_sector(address):
    check_bounds(address, 1)


cp_async_zfill = move


def cp_async_bytes(source, target, steps, nbytes):
    shared = threading.current_thread().state.shared
    for step in map(int, steps[steps < nbytes]):
        count = min(nbytes - step, 16)
        assert (source + step) % 16 == (target + step) % 16 == 0, "a misaligned access"
        assert target + step + 16 <= len(shared), "out of bounds"
        check_bounds(source + step, count)
        shared[target + step : target + step + 16] = ctypes.string_at(source + step, count).ljust(16, b"\0")


def cp_async_commit():
    """Moves finish as they start."""


def cp_async_wait(pending):
    assert pending >= 0


def cp_async_wait_all(spec):
    """Moves finish as they start."""
