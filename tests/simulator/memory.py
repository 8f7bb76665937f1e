"""The twin of `nkern.cuda.memory`. It refuses what a GPU would fault on: a misaligned access, or one out of bounds."""

import ctypes
import threading
import weakref

import numpy as np

_allocations = {}


def watch(owner, address, nbytes):
    _allocations[address] = nbytes
    weakref.finalize(owner, _allocations.pop, address, None)


def _runs(cursor):
    """The stored elements of each run, or None where it is masked."""
    form = cursor.form.value
    dtype, count = np.dtype(form.dtype), 1 if form.uniform else form.lanes
    addresses, masks = np.broadcast_arrays(cursor.address, cursor.mask)
    return [_elements(form, int(at), dtype, count) if on else None for at, on in zip(addresses.flat, masks.flat)]


def _elements(form, address, dtype, count):
    nbytes = count * dtype.itemsize
    assert address % min(nbytes, 16) == 0, "a misaligned access"
    if form.space == "shared":
        return np.frombuffer(threading.current_thread().state.shared, dtype, count, address)
    check_bounds(address, nbytes)
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype)


def check_bounds(address, nbytes):
    assert any(0 <= address - start <= size - nbytes for start, size in _allocations.copy().items()), "out of bounds"


def _read(cursor):
    form, runs = cursor.form.value, _runs(cursor)
    tile = np.zeros((len(runs), form.lanes), form.dtype)
    for values, run in zip(tile, runs):
        values[:] = 0 if run is None else run
    return tile


def load(cursor):
    """Pairs stay in their own dtype, and have a lane for each element."""
    return _read(cursor).astype(cursor.form.value.arithmetic.removesuffix("x2"))


def load_or(cursor, default):
    return default if cursor is None else load(cursor)


def load_index(cursor):
    return _read(cursor)[:, :1].astype(np.int64)


def zeros(cursor):
    return np.zeros((len(cursor.address), cursor.form.value.lanes), cursor.form.value.arithmetic)


def store(cursor, tile):
    if cursor is not None:
        form, runs = cursor.form.value, _runs(cursor)
        for values, run in zip(np.broadcast_to(tile, (len(runs), form.lanes)), runs):
            if run is not None:
                run[:] = values[: len(run)]


store_index = store


def move(source, target):
    values, dtype = _read(source), np.dtype(target.form.value.dtype)
    if dtype.kind in "iu" and values.dtype.kind not in "iu":
        limits = np.iinfo(dtype)
        values = np.clip(np.nan_to_num(values.astype(np.float64).astype(np.longdouble)), limits.min, limits.max)
    store(target, values.astype(dtype))


def rounded(tile, cursor):
    return tile.astype(cursor.form.value.dtype).astype(tile.dtype)


def regrouped(tile, cursor):
    return tile.reshape(-1, cursor.form.value.lanes)


def itemsize(form):
    return np.dtype(form.value.dtype).itemsize


def run_bytes(form):
    return itemsize(form) * form.value.lanes


def is_streamed(form):
    return form.value.space == "streamed"
