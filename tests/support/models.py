"""What the tests of whole models share, be they RWKV or transformers."""

import contextlib
import itertools
import sys
from pathlib import Path

import numpy as np

import nkern as nk
from nkern import models

VOCABULARY = 256


def prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCABULARY, size=length).tolist() for length in lengths]


def alone(model, tokens):
    """The logits after each of `tokens`, and the state after the last."""
    state = model.new_state(1)
    return nk.to_numpy(model.forward([tokens], state, all_logits=True)), state.get(0)


def assert_same_state(got, want):
    assert want.any()
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want[want > -1e29]).max())


def error_of(got, want):
    """The largest difference, as a share of the largest logit."""
    got, want = nk.to_numpy(got), nk.to_numpy(want)
    assert (got.shape, got.dtype) == (want.shape, np.float32)
    return np.abs(got - want).max() / np.abs(want).max()


@contextlib.contextmanager
def interrupted_at(moment):
    """Python raises Ctrl-C where a function starts or a call ends. This counts those places in nkern.models."""
    moments, folder = itertools.count(), str(Path(models.__file__).parent)

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(folder) and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def growth_while_loading(small, large):
    """For a child on Linux: the bytes that its peak grows by. The small model loads the libraries and kernels."""
    from pathlib import Path

    from nkern import models

    def kilobytes(field):
        return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])

    models.load(small)
    before = kilobytes("VmRSS")
    models.load(large)
    return 1024 * (kilobytes("VmHWM") - before)
