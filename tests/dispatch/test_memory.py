"""After an early free or a lack of memory the next call is right, and long runs do not grow."""

import gc
import math
import sys

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.core import registry
from tests.support import children
from tests.support.checking import assert_close, noise, on
from tests.support.targets import HARDWARE


@pytest.mark.on(*HARDWARE)
def test_an_input_may_go_as_soon_as_the_call_returns(device):
    x, weight = noise((700, 200)), noise(200)
    source = x.copy()
    y = nk.rms_norm(nk.asarray(source, device=device), on(device, weight))
    source[...] = np.nan
    del source
    gc.collect()
    successors = [on(device, np.full(like.shape, np.nan)) for like in (x, weight, x)]
    assert_close(y, reference.rms_norm(x, weight))
    assert all(np.isnan(nk.to_numpy(each)).all() for each in successors)


@pytest.mark.on(*HARDWARE)
def test_a_result_that_no_memory_holds_and_then_one_that_fits(device):
    side = nk.empty(math.isqrt(registry.resolve(device).largest // 4) + 1, device=device)
    with pytest.raises(MemoryError):
        nk.add(side, side[:, None])
    assert_close(nk.add(on(device, [1, 2]), on(device, [[10], [20]])), [[11, 12], [21, 22]])


def memory_after_each_fifth(device, calls):
    """The most that the process and the device have held, in bytes, as calls of ever new shapes go by."""
    import resource

    import numpy as np

    import nkern as nk
    from nkern import reference
    from nkern.core import registry
    from tests.support.checking import assert_close, noise, on

    def held_by_the_device():
        if device.startswith("cuda"):
            from cuda.bindings import driver  # The GPU's own count would take in other tests' processes.

            reserved = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
            return int(driver.cuMemPoolGetAttribute(registry.resolve(device)._pool, reserved)[1])
        return registry.resolve(device).runtime.pool.nbytes if device == "webgpu" else 0

    values, random, peaks = noise((200, 256)), np.random.default_rng(0), []
    whole = on(device, values)
    for _ in range(5):
        for rows, width in random.integers((2, 200), (200, 256), (calls // 10, 2)):
            y = nk.rms_norm(nk.silu(whole[:rows, :width]), eps=1 / rows)
        assert_close(y, reference.rms_norm(reference.silu(values[:rows, :width]), eps=1 / rows))
        peaks.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, held_by_the_device()))
    return peaks


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory in other units")
@pytest.mark.on(*HARDWARE)
def test_memory_stays_flat(device):
    _, settled, *_, last = children.run(memory_after_each_fifth, device, 100_000)
    assert max(np.subtract(last, settled)) <= 8 << 20
