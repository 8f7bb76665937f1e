"""The twin of `nkern.cuda.primitives.codes`."""

import numpy as np

from nkern.cuda.params.matmul import BYTE_BIAS
from nkern.jit.arguments import Tag
from tests.targets.cuda.simulator.memory import load


def load_biased(cursor, bias):
    assert bias == BYTE_BIAS
    return load(cursor) + bias


def load_levels(cursor, column, table):
    spec = cursor.spec.value
    codes = load(cursor._replace(spec=Tag(spec._replace(vec=max(spec.vec // 2, 1))))).astype(int)
    columns = column % 2 + np.arange(spec.vec)
    return np.array(table.value, np.float32)[codes[:, columns // 2] >> columns % 2 * 4 & 15]
