"""The check of `sample`."""

import numpy as np

import nkern as nk
from nkern import reference
from tests.support.checking import F32, noise, on


def check_sample(device, shape, dtype=F32, **options):
    logits, uniform = noise(shape, dtype), np.random.default_rng(1).random(shape[0], F32)
    got = nk.sample(on(device, logits, dtype), on(device, uniform), **options)
    assert np.array_equal(nk.to_numpy(got), reference.sample(logits, uniform, **options))
