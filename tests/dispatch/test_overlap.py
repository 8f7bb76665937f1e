"""Whatever `out` overlaps, the result is that of reading every input before writing."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import as_tuple, assert_close, noise, on
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.quick

# Each takes one (16, 200) array, and returns the op's arguments and its outs as views of it.
OVERLAPS = {
    "ahead": ("silu", lambda m: ([m[:-1]], [m[1:]])),
    "behind": ("silu", lambda m: ([m[1:]], [m[:-1]])),
    "one element on": ("copy", lambda m: ([m.reshape(-1)[:-1]], [m.reshape(-1)[1:]])),
    "reversed": ("copy", lambda m: ([m], [m[::-1]])),
    "transposed": ("copy", lambda m: ([m[:, :16]], [m[:, :16].T])),
    "interleaved": ("silu", lambda m: ([m[::2]], [m[1::2]])),
    "a broadcast row": ("add", lambda m: ([m, m[3]], [m])),
    "both inputs": ("mul", lambda m: ([m, m], [m])),
    "the weight": ("rms_norm", lambda m: ([m[:8], m[9]], [m[8:]])),
    "the next row": ("softmax", lambda m: ([m[:-1]], [m[1:]])),
    "each gradient": ("silu_mul_bwd", lambda m: ([m[:4], m[4:8], m[8:12]], [m[2:6], m[6:10]])),
    "a sum over an input": ("rms_norm_bwd", lambda m: ([m[:4], m[4:8], m[8]], [m[7:11], m[0]])),
    "a product's rows": ("linear", lambda m: ([m[:3], m[4:]], [m[:3, 8:20]])),
    "a product's weight": ("linear", lambda m: ([m[:3], m[4:]], [m[13:, :12]])),
}


@pytest.mark.parametrize(("op", "views"), OVERLAPS.values(), ids=OVERLAPS)
def test_reads_come_before_writes(device, op, views):
    host = noise((16, 200))
    inputs, outs = views(memory := on(device, host))
    getattr(nk, op)(*inputs, out=tuple(outs) if len(outs) > 1 else outs[0])

    want = host.astype(np.float64)
    for out, result in zip(views(want)[1], as_tuple(getattr(reference, op)(*views(host)[0]))):
        out[...] = result
    assert_close(memory, want)


def test_take_into_its_own_table(device):
    host = noise((4, 200))
    table = on(device, host)
    assert_close(nk.take(table, [3, 2, 1, 0], out=table), host[::-1])


@pytest.mark.on(*HARDWARE)
def test_overlap_is_judged_anew_for_arrays_of_the_same_layout(device):
    host = noise(400_000)
    for start in (200_000, 4, 0, 199_996, 8, 200_000):
        memory = on(device, host)
        assert_close(nk.silu(memory[:200_000], out=memory[start : start + 200_000]), reference.silu(host[:200_000]))
