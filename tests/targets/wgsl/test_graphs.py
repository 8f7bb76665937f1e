"""WebGPU's recorded graphs and its clock."""

import gc
import time

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.wgsl.runtime import adapter, clock, compat
from tests.support.checking import assert_close, noise, on

pytestmark = pytest.mark.on("webgpu")


@pytest.fixture
def new_clock(gpu):
    """The device chooses its clock again, during the test and after."""
    vars(gpu).pop("_clock", None)
    yield
    vars(gpu).pop("_clock", None)


def test_a_replay_is_one_pass_and_binds_nothing(device, gpu, monkeypatch):
    x, passes, encode = nk.zeros(5, device=device), [], compat.encode
    with nk.capture(device) as graph:
        for _ in range(200):
            nk.add(x, 1, out=x)
    nk.add(x, 1, out=x)
    nk.synchronize(device)
    monkeypatch.setattr(compat, "encode", lambda compute, batch: (passes.append(len(batch)), encode(compute, batch)))
    monkeypatch.setattr(gpu.runtime.gpu, "create_bind_group", None)
    graph.replay()
    nk.add(x, 1, out=x)
    graph.replay()
    assert nk.to_numpy(x).tolist() == [402] * 5
    assert passes == [200, 200, 1, 200], "a pass for each replay, and one that is ready for the next"


def test_a_graph_outlasts_a_trim(device, gpu):
    x = nk.zeros((3, 200), device=device)
    with nk.capture(device) as graph:
        y = nk.mul(nk.silu(x), 2)
    gpu.runtime.pool.trim()
    gpu.runtime.queue.uniforms.make_room(4 << 20)
    gc.collect()
    others = [on(device, np.ones((3, 200))) for _ in range(4)]
    nk.copy(noise((3, 200)), out=x)
    graph.replay()
    assert_close(y, 2 * reference.silu(noise((3, 200))))
    assert all((nk.to_numpy(other) == 1).all() for other in others)


def test_without_them_everything_still_works(device, gpu, new_clock, monkeypatch):
    monkeypatch.setattr(compat, "_library", lambda: None)
    with nk.profile() as prof:
        y = nk.mul(nk.silu(on(device, noise(300))), 2)
    assert_close(y, 2 * reference.silu(noise(300)))
    assert gpu._clock is None
    assert [event.seconds > 0 for event in prof.events] == [True, True]


def test_a_bad_dispatch_is_still_an_exception(device, gpu):
    import wgpu

    x = nk.zeros(5, device=device)
    [dispatch] = gpu.runtime.queue.diverted(lambda: nk.add(x, 1, out=x))
    with pytest.raises(wgpu.GPUValidationError):
        gpu.runtime.queue.submit([dispatch._replace(grid=(adapter.MOST_WORKGROUPS + 1, 1))])
    assert nk.to_numpy(nk.add(x, 2)).tolist() == [2] * 5


def test_timestamps_are_read_in_bulk_and_keep_to_their_ops(device, gpu, new_clock, monkeypatch):
    if adapter.TIMESTAMPS not in gpu.runtime.gpu.features:
        pytest.skip("this adapter has no timestamps")
    monkeypatch.setattr(clock, "_READINGS", 4)
    small, large = nk.zeros(4, device=device), nk.zeros(1 << 20, device=device)
    nk.to_numpy(nk.silu(small, out=small))
    reads, read = [], gpu.runtime.queue.read
    monkeypatch.setattr(gpu.runtime.queue, "read", lambda *args: (reads.append(args), read(*args)))
    start = time.perf_counter()
    with nk.profile() as prof:
        for x in [small, small, large] * 3 + [small[:0]]:
            nk.silu(x, out=x)
    seconds = np.array([event.seconds for event in prof.events])
    assert 0 < seconds.sum() < time.perf_counter() - start
    assert (seconds[:-1] > 0).all() and seconds[-1] == 0, "only the empty op took no time"
    assert len(reads) == 3
