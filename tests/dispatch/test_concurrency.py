"""Threads and forked children get right answers, and neither hang nor abort."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import nkern as nk
from nkern import reference
from tests.support import children, libraries
from tests.support.checking import assert_close, noise, on
from tests.support.targets import HARDWARE


@pytest.mark.on(*HARDWARE)
def test_threads_do_not_share_scratch_or_arguments(device):
    def work(seed):
        inputs = noise((700, 200), seed=seed), noise((700, 200), seed=seed + 8), noise(200, seed=seed)
        expected = reference.rms_norm_bwd(*inputs)
        for _ in range(10):
            for got, want in zip(nk.rms_norm_bwd(*(on(device, values) for values in inputs)), expected):
                assert_close(got, want)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.on("cuda")
def test_threads_on_streams_of_their_own(device):
    library, torch = libraries.torch("cuda"), pytest.importorskip("torch")

    def work(seed):
        inputs = noise((700, 200), seed=seed), noise((700, 200), seed=seed + 8), noise(200, seed=seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [library.make(values) for values in inputs]
            for results in [nk.rms_norm_bwd(*tensors) for _ in range(20)]:
                for got, want in zip(results, reference.rms_norm_bwd(*inputs)):
                    assert_close(library.read(got), want)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def threads_then_a_fork_then_threads(device):
    """The values that softmax gave in this process, and what became of a forked child that tried it."""
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor

    import nkern as nk

    def values(_=None):
        return set(nk.to_numpy(nk.softmax(nk.zeros((4096, 64), device=device))).ravel().tolist())

    def in_threads():
        with ThreadPoolExecutor(8) as pool:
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


def a_fork_while_another_thread_loads(point):
    """The child's exit code, which is 0 if its result was right."""
    import multiprocessing
    import sys
    import threading
    import time

    import numpy as np

    import nkern as nk
    from nkern.core import cache

    inside = threading.Event()

    def dawdle():
        if not inside.is_set():
            inside.set()
            time.sleep(0.2)

    def work():
        assert (nk.softmax(np.zeros((4096, 64), np.float32)) == 1 / 64).all()

    if point == "import":
        sys.addaudithook(lambda event, given: event == "import" and given[0] == "numba.core" and dawdle())
    else:
        cache.load = lambda path, load=cache.load: dawdle() or load(path)
    threading.Thread(target=work).start()
    assert inside.wait(120)
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    return child.exitcode


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("point", ["import", "compilation"])
def test_a_forked_child_inherits_no_lock_that_is_held(point):
    assert children.run(a_fork_while_another_thread_loads, point) == 0


def batches_of_a_data_loader():
    """The values that workers gave: first those that import nkern themselves, and then those that inherit it."""
    import torch

    def collate(items):
        import nkern as nk

        return nk.softmax(torch.zeros(4096, 64))

    def values():
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        batches = torch.utils.data.DataLoader(range(4), collate_fn=collate, **options)
        return torch.cat(list(batches)).unique().tolist()

    torch.set_num_threads(2)
    torch.ones(2**22).exp()  # Starts OpenMP's threads, which a child lacks.
    return values(), collate([]).unique().tolist(), values()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems spawn workers")
def test_a_data_loaders_workers():
    pytest.importorskip("torch")
    assert children.run(batches_of_a_data_loader, NUMBA_NUM_THREADS=2) == [[1 / 64]] * 3


def torchs_threads_after_an_op(chosen):
    import numpy as np

    import nkern as nk

    if chosen:
        import torch

        torch.set_num_threads(chosen)
    assert (nk.softmax(np.zeros((4096, 64), np.float32)) == 1 / 64).all()
    import torch

    return torch.get_num_threads()


@pytest.mark.parametrize(("chosen", "count"), [(2, 2), (None, 1)], ids=["torch first", "nkern first"])
def test_torchs_thread_count_is_left_alone(chosen, count):
    pytest.importorskip("torch")
    assert children.run(torchs_threads_after_an_op, chosen, OMP_NUM_THREADS=1, NUMBA_NUM_THREADS=3) == count


def threading_layers_after_an_op():
    """The one in use, and whether OpenMP's is loaded."""
    import sys

    import numba
    import numpy as np

    import nkern as nk

    assert (nk.softmax(np.zeros((4096, 64), np.float32)) == 1 / 64).all()
    return numba.threading_layer(), "numba.np.ufunc.omppool" in sys.modules


@pytest.mark.parametrize(
    "setting",
    [{"NUMBA_THREADING_LAYER": "workqueue"}, {"NUMBA_THREADING_LAYER_PRIORITY": "workqueue omp tbb"}],
    ids=["by name", "by priority"],
)
def test_openmp_is_not_loaded_for_another_threading_layer(setting):
    assert children.run(threading_layers_after_an_op, NUMBA_NUM_THREADS=2, **setting) == ["workqueue", False]


def digest_of_sums():
    import hashlib

    import nkern as nk
    from nkern import reference
    from tests.support.checking import assert_close, noise

    inputs = noise((3001, 200)), noise((3001, 200), seed=1), noise(200)
    d_weight = nk.rms_norm_bwd(*inputs)[1]
    assert_close(d_weight, reference.rms_norm_bwd(*inputs)[1])
    return hashlib.sha256(d_weight).hexdigest()


@pytest.mark.on("cpu")
def test_the_number_of_threads_changes_no_bit(device):
    assert children.run(digest_of_sums, NUMBA_NUM_THREADS=3) == children.run(digest_of_sums, NUMBA_NUM_THREADS=1)
