"""The twin of `nkern.cuda.primitives.mma`."""

import numpy as np

from nkern.cuda.params.hardware import WARP
from tests.targets.cuda.simulator.threads import pooled, thread_index


def blank(shape):
    dtype, *sizes = shape.value
    return np.zeros(sizes, dtype)


def mma(sums, a, b):
    if b.dtype.itemsize > 2:
        return sums + (a @ b.T).reshape(sums.shape)
    row, quarter = divmod(thread_index() % WARP, 4)
    offers = pooled((a.astype(b.dtype), b))

    def whole(side, row):
        return np.hstack([offer[side] for offer in offers[4 * row : 4 * row + 4]]).astype(np.float32)

    return sums + np.stack([(whole(0, row) @ whole(1, 2 * quarter + element).T).ravel() for element in (0, 1)], 1)
