"""Attention on arrays larger than a binding, in more work than one dispatch may have, and at Mesa's cap on loops."""

import numpy as np
import pytest

import nkern as nk
from nkern.wgsl.params import tuning
from tests.families.attention import HEADS, Attention, Paged, both, by_head, cached
from tests.support.checking import F32, A, assert_close, check, on
from tests.support.webgpu import WINDOW

pytestmark = pytest.mark.on("webgpu")


@pytest.mark.parametrize(
    "case",
    [
        *both((5, 40, 50), HEADS, causal=True, mask=A("bool", (5, 1, 40, 50))),
        *both((2, 200, 300), HEADS, causal=True),
        Attention("attention", (1, 200, 300), HEADS, F32, by_head, return_lse=True),
        Attention("attention", (3, 1, 300), HEADS),
        Attention("attention", [100, 0, 120], HEADS),
        *cached((5, 30), 0, (8, 1, 64)),
        Paged("paged_attention", [1, 2] * 10, 0, HEADS, page_size=2),
    ],
    ids=str,
)
def test_arrays_larger_than_a_binding(device, bindings, case):
    check(case, device)
    assert bindings and max(bindings) <= WINDOW + 512


def test_what_cannot_be_cut_is_refused_with_the_limit(device, bindings):
    pool, token = nk.zeros((40, 16, 1, 64), device=device), on(device, np.ones((1, 1, 1, 64)))
    cache = pool, nk.copy(pool), on(device, [[0]], "int32"), on(device, [0], "int32")
    limit = f"spans 163840 bytes, expected at most the {WINDOW} of a webgpu binding"
    with pytest.raises(nk.DeviceError, match=f"append_kv: k_pages {limit}"):
        nk.append_kv(token, token, *cache)
    with pytest.raises(nk.DeviceError, match=f"paged_attention: k_pages {limit}"):
        nk.paged_attention(token, *cache)
    with pytest.raises(nk.DeviceError, match=f"attention: one sequence's k for one group of heads {limit}"):
        nk.attention(token, *[pool.reshape(1, -1, 1, 64)] * 2)
    assert not nk.to_numpy(pool).any() and nk.to_numpy(cache[3]) == 0


@pytest.mark.parametrize("case", [*both((2, 300, 300), HEADS, causal=True), *both((3, 1, 900), HEADS)], ids=str)
def test_long_work_is_cut_into_dispatches(device, gpu, dispatches, monkeypatch, case):
    """With a GPU's splits, too."""
    monkeypatch.setattr(gpu, "tuning", tuning.HARDWARE._replace(most_work=1 << 22))
    check(case, device)
    assert len(dispatches) > 4


def test_the_longest_rows_that_mesa_can_finish(device, gpu):
    if not gpu.is_software:
        pytest.skip("only a software adapter has this limit")
    q, most = nk.zeros((1, 17, 1, 64), device=device), 129_984
    v = nk.zeros((1, most + 1, 1, 64), device=device)
    nk.copy(np.full((1, 64), most, F32), out=v[0, most - 1])
    with pytest.raises(nk.DeviceError, match=r"expected at most \d+ on a software adapter") as refusal:
        nk.attention(q, v, v)
    assert str(most) in str(refusal.value)
    assert_close(nk.attention(q, v[:, :most], v[:, :most]), np.ones(q.shape))
