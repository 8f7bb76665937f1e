"""The twin of `nkern.cuda.primitives.codes`."""

import numpy as np

from nkern.cuda.params.quantized import BIASES, BYTE_UNITS, PAIR_BIASES, PIECE
from nkern.jit.arguments import Tag
from tests.targets.cuda.simulator.memory import load


def _fields(cursor, column, bits):
    spec, share = cursor.spec.value, 8 // bits
    stored = load(cursor._replace(spec=Tag(spec._replace(vec=max(spec.vec // share, 1))))).astype(int)
    if spec.vec == PIECE:
        columns = column % 8 + np.arange(8) // 2 * 8 + np.arange(8) % 2
    else:
        columns = column % share + np.arange(spec.vec)
    return stored[:, columns // share] >> columns % share * bits & 2**bits - 1


def _codes(codes, high, column, spec):
    return _fields(codes, column, spec.bits) + (_fields(high, column, spec.high_bits) << 4 if spec.high_bits else 0)


def load_values(codes, high, column, spec, bias):
    assert bias == BIASES[spec.value.bits]
    found, levels = _codes(codes, high, column, spec.value), np.array(spec.value.levels, np.float32)
    return levels[found] if len(levels) else found.astype(np.float32) + bias


def load_codes(codes, high, column, spec, kind):
    dtype, found = np.dtype(kind.value.dtype), _codes(codes, high, column, spec.value)
    if spec.value.levels:
        return np.array(spec.value.levels, np.float32)[found].astype(dtype)
    return ((found - 128) * BYTE_UNITS[dtype] if spec.value.bits == 8 else found + PAIR_BIASES[dtype]).astype(dtype)


def like_codes(number, kind):
    return np.full((2, 8), number).astype(kind.value.dtype)


def in_code_order(pairs, spec):
    """Codes keep their order here."""
    return pairs


def fill_level_table(warp, warps, spec, kind):
    """Levels need no table here."""


load_stored = load


def widened(stored, spec):
    return stored
