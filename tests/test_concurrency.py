"""Threads and forked children get right answers, and neither hang nor abort."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import nkern as nk
from nkern import reference
from tests import children
from tests.checking import assert_close, noise, on
from tests.targets import HARDWARE


@pytest.mark.on(*HARDWARE)
def test_threads_do_not_share_scratch_or_arguments(device):
    def work(seed):
        inputs = noise((700, 200), seed=seed), noise((700, 200), seed=seed + 4), noise(200, seed=seed)
        expected = reference.rms_norm_bwd(*inputs)
        for _ in range(10):
            for got, want in zip(nk.rms_norm_bwd(*(on(device, values) for values in inputs)), expected):
                assert_close(got, want)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def threads_then_a_fork_then_threads(device):
    """The values that softmax gave in this process, and what became of a forked child that tried it."""
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor

    import nkern as nk

    def values(_=None):
        return set(nk.to_numpy(nk.softmax(nk.zeros((4096, 64), device=device))).ravel().tolist())

    def in_threads():
        with ThreadPoolExecutor(4) as pool:
            return set().union(*pool.map(values, range(16)))

    def report():
        try:
            sender.send(sorted(values()))
        except nk.DeviceError:
            sender.send("DeviceError")

    found = in_threads() | values()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=report, daemon=True)
    child.start()
    child.join(120)
    return sorted(found | in_threads()), receiver.recv() if receiver.poll() else f"exit code {child.exitcode}"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("target", "layer"), [("cpu", "default"), ("cpu", "workqueue"), ("webgpu", "default"), ("cuda", "default")]
)
def test_a_forked_child_works_on_the_cpu_and_is_refused_a_gpu(device, layer):
    parent, child = children.run(threads_then_a_fork_then_threads, device, NUMBA_THREADING_LAYER=layer)
    assert parent == [1 / 64]
    assert child == ([1 / 64] if device == "cpu" else "DeviceError")


def digest_of_sums():
    import hashlib

    import nkern as nk
    from nkern import reference
    from tests.checking import assert_close, noise

    inputs = noise((3001, 200)), noise((3001, 200), seed=1), noise(200)
    d_weight = nk.rms_norm_bwd(*inputs)[1]
    assert_close(d_weight, reference.rms_norm_bwd(*inputs)[1])
    return hashlib.sha256(d_weight).hexdigest()


@pytest.mark.on("cpu")
def test_the_number_of_threads_changes_no_bit(device):
    assert children.run(digest_of_sums, NUMBA_NUM_THREADS=3) == children.run(digest_of_sums, NUMBA_NUM_THREADS=1)
