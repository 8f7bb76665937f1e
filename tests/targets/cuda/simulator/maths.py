"""The twin of `nkern.cuda.primitives.maths`."""

import math

import numpy as np

exp, expm1, plus, greater = np.exp, np.expm1, np.add, np.fmax
exp2, log, log1p_near_zero = np.exp2, np.log, np.log1p


def normal_tail(a):
    return (np.vectorize(math.erfc)(a.astype(np.float64) * math.sqrt(0.5)) / 2).astype(a.dtype)


def norm_scale(x):
    return np.where(x < np.inf, 1 / np.sqrt(x), np.nan)


def fma(a, b, c):
    return (a.astype(np.longdouble) * b + c).astype(a.dtype)


def high_product(a, b):
    return (a.astype(object) * b >> 64).astype(np.int64)


def from_bits(bits, model):
    return bits.astype(f"i{model.itemsize}").view(model.dtype)


def short_quotient(number, multiplier, shift):
    return number * multiplier >> 31 + shift
