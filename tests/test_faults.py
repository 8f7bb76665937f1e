"""After an interrupt, a lack of memory or an early free, the next call is right; and long runs do not grow."""

import gc
import math
import signal
import sys

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.core import process, registry
from tests import children
from tests.checking import assert_close, noise, on
from tests.targets import HARDWARE


@pytest.fixture
def ctrl_c():
    """Sends it, even if this process was started with it ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


def interrupted_and_called_again(device, module):
    """Ctrl-C comes as `module` is imported, or else as a compilation starts. Returns the kernels compiled after it."""
    import signal
    import sys

    import pytest

    import nkern as nk
    from nkern import reference
    from nkern.core import cache
    from tests.checking import assert_close, noise, on

    pending, saved = [signal.SIGINT], []

    def interrupt():
        if pending:
            signal.raise_signal(pending.pop())

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if module:
        sys.addaudithook(lambda event, given: event == "import" and given[0] == module and interrupt())
    else:
        cache.load = lambda path, load=cache.load: interrupt() or load(path)
    x = noise((3, 200))
    with pytest.raises(KeyboardInterrupt):
        nk.silu(on(device, x))
    cache.save = lambda path, code: saved.append(path)
    assert_close(nk.silu(on(device, x)), reference.silu(x))
    return len(saved)


@pytest.mark.parametrize(
    ("target", "module"),
    [("cpu", "numba.core.typing"), ("cuda", "numba.core.typing"), ("webgpu", "wgpu.backends.wgpu_native._api")],
)
def test_an_interrupt_while_the_compiler_is_imported(device, module, tmp_path):
    empty_cache = {"NKERN_CACHE_DIR": tmp_path} if device.startswith("cuda") else {}  # Or Numba is never imported.
    children.run(interrupted_and_called_again, device, module, **empty_cache)


@pytest.mark.on("cpu", "cuda")
def test_an_interrupt_waits_for_a_compilation(device, tmp_path):
    assert children.run(interrupted_and_called_again, device, None, NKERN_CACHE_DIR=tmp_path) == 0


def test_a_second_interrupt_does_not_wait(ctrl_c):
    passed = []
    with pytest.raises(KeyboardInterrupt), process.defer_sigint():
        for press in (1, 2):
            ctrl_c()
            passed.append(press)
    assert passed == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.on("webgpu")
def test_an_interrupt_loses_no_queued_work(device, ctrl_c, monkeypatch):
    from nkern.wgsl.runtime import compat

    y, encode = nk.relu(on(device, [-1, 271828])), compat.encode
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compat, "encode", lambda *given: ctrl_c() or encode(*given))
        nk.synchronize(device)
    assert_close(y, [0, 271828])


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
    from tests.checking import assert_close, noise, on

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
