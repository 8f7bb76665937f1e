"""WebGPU at its edges: a browser's limits, empty operands, 32-bit counts, and Mesa's cap on a thread's loops."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support import browser_limits, children
from tests.support.checking import A, Case, assert_close, check, noise, on
from tests.support.webgpu import WINDOW

pytestmark = pytest.mark.on("webgpu")


WIDE = WINDOW // 2 + 1
"""Columns that take several bindings."""
TURNS = 70_001
"""More than the 65535 after which Mesa 22 silently leaves a thread's loops."""


def test_a_device_with_a_browsers_limits_and_no_feature(device):
    def held():
        import nkern as nk
        from nkern.core import registry
        from tests.support import browser_limits
        from tests.support.checking import Case, check

        browser_limits.pytest_configure()
        with nk.profile() as prof:
            check(Case("silu", (3, 200)), "webgpu")
        gpu = registry.resolve("webgpu")
        return gpu.runtime.gpu.limits, list(gpu.runtime.gpu.features), gpu.largest, len(prof.events)

    limits, *rest = children.run(held)
    assert limits | browser_limits.LIMITS == limits
    assert rest == [[], 256 << 20, 1]


def test_sums_of_no_rows_that_are_wider_than_a_binding(device, bindings):
    nothing = nk.zeros((0, WIDE), device=device)
    total, d_weight = (on(device, noise(WIDE)) for _ in range(2))
    nk.sum(nothing, axis=0, out=total)
    nk.rms_norm_bwd(nothing, nothing, on(device, noise(WIDE)), out=(None, d_weight))
    assert not nk.to_numpy(total).any() and not nk.to_numpy(d_weight).any()


def test_a_table_of_no_rows_that_is_wider_than_a_binding(device, bindings):
    got = nk.take(nk.zeros((0, WIDE), device=device), on(device, [0, 1], "int32"))
    assert_close(got, np.full((2, WIDE), np.nan))


def test_a_row_too_long_to_count_is_refused(device):
    one, out = on(device, [1]), on(device, 5)
    # No software driver could hold such a row, so this one repeats an element.
    row = nk.Array._over(one._layout._replace(shape=(2**32 + 8,), strides=(0,)), one._address, one._owner)
    with pytest.raises(nk.DeviceError, match=r"fewer than 2\*\*32"):
        nk.sum(row, out=out)
    assert nk.to_numpy(out) == 5


def test_more_rows_than_one_threads_loop_can_add_up(device, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "tuning", gpu.tuning._replace(summing_threads=1))
    check(Case("rms_norm_bwd", (TURNS, 4), grad=A(mean=3), x=A(mean=3)), device)


@pytest.mark.thorough
def test_more_rows_than_one_threads_loop_can_fold(device):
    check(Case("sum", (8 * TURNS, 4), axis=0), device)
    weight = noise((TURNS, 4))
    weight[-1] = -50, 60, 70, 80
    got, want = nk.quantize_int8(on(device, weight)), reference.quantize_int8(weight)
    assert_close(got.rx, want.rx)


@pytest.mark.thorough
def test_a_row_as_long_as_mesas_largest_buffer(device, gpu):
    row = nk.zeros(min(gpu.largest, 2 << 30) // 2, dtype="float16", device=device)
    nk.copy(np.float16([1, 2, 4]), out=row[:: (row.size - 1) // 2])
    assert_close(nk.sum(row), 7)
