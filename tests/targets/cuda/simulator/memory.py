"""The twin of `nkern.cuda.primitives.memory`. Like a GPU, it refuses an access misaligned or out of bounds."""

import ctypes
import threading
import weakref

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nkern.cuda.params.views import PIECE_BYTES

_allocations = {}


def watch(owner, address, nbytes):
    _allocations[address] = nbytes
    weakref.finalize(owner, _allocations.pop, address, None)


def _runs(cursor):
    """The stored elements of each vector, or None where it is masked."""
    spec = cursor.spec.value
    dtype, count = np.dtype(spec.dtype), 1 if spec.uniform else spec.vec
    addresses, masks = np.broadcast_arrays(cursor.address, cursor.mask)
    if spec.height:
        return _folded(cursor, addresses, masks)
    if spec.run > 1 and not spec.uniform:
        _check_runs(spec, addresses[:-1].reshape(-1, spec.run), masks[:-1].reshape(-1, spec.run))
    return [_elements(spec, int(at), dtype, count) if on else None for at, on in zip(addresses.flat, masks.flat)]


def _check_runs(spec, addresses, masks):
    size = np.dtype(spec.dtype).itemsize
    assert (np.diff(addresses) == size).all()
    assert (masks == masks[:, :1]).all()
    for start in map(int, addresses[masks[:, 0] | (spec.space == "reused"), 0]):
        if spec.skewed:
            check_bounds(start - start % PIECE_BYTES, spec.run * size + PIECE_BYTES)
        else:
            assert start % (spec.run * size) == 0, "a misaligned access"


def _folded(cursor, addresses, masks):
    """A vector is a column of its patch, whose lines are what is read."""
    spec, vectors = cursor.spec.value, []
    dtype = np.dtype(spec.dtype)
    for top, on in zip(map(int, addresses.flat[:: spec.height]), masks.flat[:: spec.height]):
        lines = [_elements(spec, top + i * cursor.pitch, dtype, spec.height) for i in range(spec.vec * on)]
        patch = lines and as_strided(lines[0], (spec.height, spec.vec), (dtype.itemsize, cursor.pitch))
        vectors += list(patch) if on else [None] * spec.height
    return vectors


def _elements(spec, address, dtype, count):
    nbytes = count * dtype.itemsize
    assert address % min(nbytes, 16) == 0, "a misaligned access"
    if spec.space == "shared":
        return np.frombuffer(threading.current_thread().state.shared, dtype, count, address)
    check_bounds(address, nbytes)
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype)


def check_bounds(address, nbytes):
    assert any(0 <= address - start <= size - nbytes for start, size in _allocations.copy().items()), "out of bounds"


def _read(cursor):
    spec, vectors = cursor.spec.value, _runs(cursor)
    tile = np.zeros((len(vectors), spec.vec), spec.dtype)
    for values, vector in zip(tile, vectors):
        values[:] = 0 if vector is None else vector
    return tile


def load(cursor):
    """Pairs stay in their own dtype, and are not packed."""
    return _read(cursor).astype(cursor.spec.value.arithmetic.removesuffix("x2"))


def load_or(cursor, default):
    return default if cursor is None else load(cursor)


def load_index(cursor):
    return _read(cursor)[:, :1].astype(np.int64)


def zeros(cursor):
    return np.zeros((len(cursor.address), cursor.spec.value.vec), cursor.spec.value.arithmetic)


def store(cursor, tile):
    if cursor is not None:
        spec, vectors = cursor.spec.value, _runs(cursor)
        for values, vector in zip(np.broadcast_to(tile, (len(vectors), spec.vec)), vectors):
            if vector is not None:
                vector[:] = values[: len(vector)]


store_index = store


def load_pairs(cursor):
    if cursor.spec.value.interleaved:
        return load(cursor)[:, ::2], load(cursor)[:, 1::2]
    return load(cursor), load(cursor._replace(address=cursor.address + cursor.pitch))


def store_pairs(cursor, first, second):
    if cursor.spec.value.interleaved:
        store(cursor, np.stack([first, second], -1).reshape(len(first), -1))
    else:
        store(cursor, first)
        store(cursor._replace(address=cursor.address + cursor.pitch), second)


def move(source, target):
    values, dtype = _read(source), np.dtype(target.spec.value.dtype)
    if dtype.kind in "iu" and values.dtype.kind not in "iu":
        limits = np.iinfo(dtype)
        values = np.clip(np.nan_to_num(values.astype(np.float64).astype(np.longdouble)), limits.min, limits.max)
    store(target, values.astype(dtype))


def rounded(tile, cursor):
    return tile.astype(cursor.spec.value.dtype).astype(tile.dtype)


def regrouped(tile, cursor):
    return tile.reshape(-1, cursor.spec.value.vec)


def itemsize(spec):
    return np.dtype(spec.value.dtype).itemsize


def vector_bytes(spec):
    return itemsize(spec) * spec.value.vec


def is_data(spec):
    return spec.value.space == "data"


def is_shared(spec):
    return spec.value.space == "shared"
