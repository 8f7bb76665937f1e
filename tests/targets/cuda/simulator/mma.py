"""The twin of `nkern.cuda.primitives.mma`."""

import numpy as np

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.mma import QUAD
from tests.targets.cuda.simulator.memory import load, regrouped, store
from tests.targets.cuda.simulator.threads import pooled, thread_index


def blank(shape):
    dtype, *sizes = shape.value
    return np.zeros(sizes, dtype)


def mma(sums, a, b):
    if b.dtype.itemsize > 2:
        return sums + (a @ b.T).reshape(sums.shape)
    return mma_3xtf32(sums, a, b)


def mma_3xtf32(sums, a, b):
    row, quarter = divmod(thread_index() % WARP, 4)
    offers = pooled((a.astype(b.dtype), b))

    def whole(side, row):
        return np.hstack([offer[side] for offer in offers[4 * row : 4 * row + 4]]).astype(np.float32)

    products = [(whole(0, row) @ whole(1, 2 * quarter + element).T).ravel() for element in (0, 1)]
    return sums + np.stack(products, 1).reshape(sums.shape)


def load_operand(cursor, role):
    """From each quarter's eight rows, a thread gets the pair that it would hold of an accumulator."""
    if role is None:
        return load(cursor)
    row, quarter = divmod(thread_index() % WARP, QUAD)
    lines = np.stack(pooled(load(cursor)), 1).reshape(-1, 2, 2, 8, 8)
    lines = {"a": lines.swapaxes(1, 2), "b": lines, "b.T": lines.swapaxes(3, 4)}[role.value]
    return lines[..., row, 2 * quarter : 2 * quarter + 2].reshape(-1, 4)


def paired(sums, kind):
    return sums.astype(kind.value.dtype)


def unpaired(pairs):
    return pairs.astype(np.float32)


def store_accumulator(cursor, sums):
    if cursor.spec.value.vec == 2 * QUAD:
        first, quarter = thread_index() % WARP & -QUAD, thread_index() % QUAD
        sums = np.hstack([theirs.reshape(-1, QUAD, 2)[:, quarter] for theirs in pooled(sums)[first : first + QUAD]])
    store(cursor, regrouped(sums, cursor))
