"""The twin of `nkern.cuda.engines`."""

import numpy as np

from nkern.cuda.records import BYTE_BIAS, WARP
from nkern.jit.arguments import Tag
from tests.simulator.memory import load
from tests.simulator.threads import pooled, thread_index


def blank(shape):
    dtype, *sizes = shape.value
    return np.zeros(sizes, dtype)


def multiply(sums, a, b):
    if b.dtype.itemsize > 2:
        return sums + (a @ b.T).reshape(sums.shape)
    row, quarter = divmod(thread_index() % WARP, 4)
    offers = pooled((a.astype(b.dtype), b))

    def whole(side, row):
        return np.hstack([offer[side] for offer in offers[4 * row : 4 * row + 4]]).astype(np.float32)

    return sums + np.stack([(whole(0, row) @ whole(1, 2 * quarter + lane).T).ravel() for lane in (0, 1)], 1)


def load_biased(cursor, bias):
    assert bias == BYTE_BIAS
    return load(cursor) + bias


def load_levels(cursor, column, table):
    form = cursor.form.value
    codes = load(cursor._replace(form=Tag(form._replace(lanes=max(form.lanes // 2, 1))))).astype(int)
    columns = column % 2 + np.arange(form.lanes)
    return np.array(table.value, np.float32)[codes[:, columns // 2] >> columns % 2 * 4 & 15]
