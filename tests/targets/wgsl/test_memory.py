"""The pool of buffers."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import F32, assert_close, noise

pytestmark = pytest.mark.on("webgpu")


def test_a_repeated_call_makes_nothing_new(device, gpu, dispatches):
    x = nk.asarray(noise((8, 200)), device=device)
    nk.silu(x)
    held = gpu.runtime.pool.nbytes
    nk.silu(x)
    assert dispatches[0] is dispatches[1]
    assert gpu.runtime.pool.nbytes == held


@pytest.mark.parametrize(
    "refill", [lambda device: nk.zeros(300, device=device), lambda device: nk.asarray(np.ones(300, F32), device=device)]
)
def test_queued_work_reads_a_buffer_before_its_next_owner_fills_it(device, refill):
    x = nk.asarray(noise(300), device=device)
    address, y = x._address, nk.silu(x)
    del x
    assert refill(device)._address == address
    assert_close(nk.to_numpy(y), reference.silu(noise(300)))


def test_idle_buffers_make_way_when_memory_runs_out(device, gpu, monkeypatch):
    import wgpu

    pool, create = gpu.runtime.pool, gpu.runtime.gpu.create_buffer
    pool.trim()
    room = pool.nbytes + (5 << 20)

    def create_within_room(*, size, usage):
        if "STORAGE" in usage and pool.nbytes + size > room:
            raise wgpu.GPUValidationError("Not enough memory left.")
        return create(size=size, usage=usage)

    monkeypatch.setattr(gpu.runtime.gpu, "create_buffer", create_within_room)
    # The input is idle, and then given back, while its dispatch is still in the batch.
    first = nk.silu(nk.asarray(noise(3 << 18), device=device)[:100])
    second = nk.empty(1 << 20, device=device)
    with pytest.raises(MemoryError, match="webgpu is out of memory"):
        nk.empty(1 << 20, device=device)
    assert_close(nk.to_numpy(nk.mul(first, 2, out=second[:100])), 2 * reference.silu(noise(3 << 18)[:100]))


def test_the_pool_does_not_hoard_every_size_it_has_seen(gpu, monkeypatch):
    from nkern.wgsl.runtime import memory

    monkeypatch.setattr(memory, "_IDLE_BYTES", 1 << 20)
    pool = memory.Pool(gpu.runtime.gpu, lambda: None)
    for nbytes in range(1 << 16, 1 << 20, 1 << 14):
        pool.allocate(nbytes)
        assert nbytes <= pool.nbytes <= 2 << 20
