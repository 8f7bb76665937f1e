"""WebGPU's queue keeps each submit short, as a system resets a GPU that is slow to answer, and its memory flat."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.core import registry
from nkern.wgsl.params import tuning, work
from nkern.wgsl.runtime import adapter, compat, queue
from tests.families.matmul import Linear, Matmul
from tests.families.recurrence import LENGTHS, V4, V7, Scan
from tests.families.sample import Sample
from tests.support import children
from tests.support.checking import F16, F32, A, assert_close, check, noise, on
from tests.support.layouts import bits
from tests.support.matrices import INT8, NF4
from tests.support.targets import planning_afresh

pytestmark = pytest.mark.on("webgpu")


MOST = 1 << 23


@pytest.fixture
def submits(gpu, monkeypatch):
    """The work of each compute pass that is encoded, on a GPU that allows `MOST`."""
    seen, encode = [], compat.encode

    def encode_and_note(compute, dispatches):
        seen.append(sum(dispatch.work for dispatch in dispatches))
        encode(compute, dispatches)

    gpu.synchronize()
    monkeypatch.setattr(compat, "encode", encode_and_note)
    monkeypatch.setattr(work, "BYTE", 1)  # Whole operands are bound for each piece, and these are not far from `MOST`.
    monkeypatch.setattr(gpu, "tuning", gpu.tuning._replace(most_work=MOST))
    monkeypatch.setattr(gpu.runtime.queue, "_most_work", MOST)
    return seen


@pytest.mark.parametrize(
    "case",
    [
        Linear((259, 331, 133), bias=A(), residual=A(), activation="relu", out="residual"),
        Linear((140, 530, 128), F16, weight=INT8),
        Linear((3, 2100, 200), weight=NF4),
        Linear((200, 200, 200), out="x"),
        Matmul((5, 3, 70, 100), (3, 100, 70)),
    ],
    ids=str,
)
def test_a_large_product_takes_several_submits(device, submits, case):
    check(case, device)
    assert len(submits) > 1 and max(submits) <= MOST


def test_cutting_a_product_changes_no_bit(device, gpu, request):
    x, weight = on(device, noise((259, 333))), on(device, noise((331, 333), seed=1))
    whole = nk.to_numpy(nk.linear(x, weight))
    submits = request.getfixturevalue("submits")
    with planning_afresh():
        assert np.array_equal(bits(nk.to_numpy(nk.linear(x, weight))), bits(whole))
    assert sum(submits) >= 259 * 331 * 333 > MOST >= max(submits)


@pytest.mark.parametrize(("sizes", "count"), [((4096, 4096, 4096), 1), ((4096, 4096, 14336), 4)])
def test_a_large_gpu_gets_pieces_that_fill_it(device, gpu, monkeypatch, sizes, count):
    (rows, columns, depth), steps = sizes, []
    monkeypatch.setattr(gpu, "tuning", tuning.HARDWARE._replace(most_work=work.MOST_IF_DISCRETE))
    monkeypatch.setattr(gpu.runtime, "prepare", lambda plan, step: steps.append(step) or (lambda words, stream: None))
    nk.linear(*(nk.empty((size, depth), dtype=F16, device=device) for size in (rows, columns)))
    assert [step.workgroups for step in steps] == [1024 // count] * count


@pytest.mark.parametrize(
    "case", [Scan(V7, LENGTHS, (12, 64)), Scan(V7, (3, 19), (12, 64)), Scan(V4, [9, 40], 20000)], ids=str
)
def test_a_long_time_mix_takes_several_submits(device, submits, case):
    check(case, device)
    assert len(submits) > 1 and max(submits) <= MOST


def test_sampling_many_rows_takes_several_submits(device, submits):
    check(Sample((40, 2000), top_p=0.9), device)
    assert len(submits) > 1 and max(submits) <= MOST


@pytest.mark.parametrize("count", [30, 200], ids=["in a batch", "encoded ahead"])
def test_a_long_replay_takes_several_submits(device, submits, count):
    x = nk.zeros(5, device=device)
    with nk.capture(device) as graph:
        for _ in range(count):
            nk.add(x, 1, out=x)
    for _ in range(3):
        graph.replay()
    assert nk.to_numpy(x).tolist() == [3 * count] * 5
    assert max(submits) == MOST


def test_a_profile_times_all_the_submits_of_an_op(device, gpu, submits, monkeypatch):
    if adapter.TIMESTAMPS not in gpu.runtime.gpu.features:
        pytest.skip("this adapter has no timestamps")
    x, marks, encoded = noise((300, 200)), [], gpu.runtime.queue._encoded

    def encode_and_note(dispatches, writes=None):
        marks.append([name.partition("_")[0] for name in writes or () if name != "query_set"])
        return encoded(dispatches, writes)

    given = on(device, x)
    monkeypatch.setattr(gpu.runtime.queue, "_encoded", encode_and_note)
    with nk.profile() as prof:
        y = nk.linear(given, given)
    assert marks == [["beginning"], *[[]] * (len(marks) - 2), ["end"]]
    assert prof.events[0].seconds > 0 and max(submits) <= MOST
    assert_close(y, reference.linear(x, x))


def queued(kind, device):
    """A function of a count that queues more work of one kind."""
    x, host = nk.zeros(4, device=device), np.ones(1 << 18, F32)
    with nk.capture(device) as graph:
        for _ in range(64):
            nk.add(x, 1, out=x)

    def profiled(_):
        with nk.profile():
            nk.add(x, 1, out=x)

    return {
        "uploads": lambda _: nk.asarray(host, device=device),
        "small uploads": lambda _: nk.asarray(host[:1], device=device),
        "zeros": lambda _: nk.zeros(4, device=device),
        "uniforms": lambda count: [nk.add(x, count + step / 64, out=x) for step in range(64)],
        "ops": lambda _: [nk.add(x, 1, out=x) for _ in range(64)],
        "replays": lambda _: graph.replay(),
        "profiles": profiled,
    }[kind]


@pytest.mark.parametrize("kind", ["uploads", "small uploads", "zeros", "uniforms", "ops", "replays", "profiles"])
def test_the_host_never_runs_far_ahead_of_the_gpu(device, monkeypatch, kind):
    more, calls, driver = queued(kind, device), [], registry.resolve(device).runtime.gpu.queue
    for name, mark in [("write_buffer", "+"), ("submit", "+"), ("read_buffer", " ")]:
        call = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda *given, call=call, mark=mark: calls.append(mark) or call(*given))
    monkeypatch.setattr(queue, "_MOST_HELD", 16 * queue._CALL_BYTES)
    for count in range(100):
        more(count)
    assert len(calls) >= 100
    assert max(map(len, "".join(calls).split())) <= 20, "calls to the driver between two waits"


def growth_over_uploads():
    """Of the process's resident memory, in MiB."""
    import mmap
    from pathlib import Path

    import numpy as np

    import nkern as nk

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

    host = np.ones(2 << 20, np.float32)
    nk.to_numpy(nk.asarray(host, device="webgpu"))
    before = resident()
    for _ in range(150):
        nk.asarray(host, device="webgpu")
    return resident() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_uploads_that_are_dropped_at_once_do_not_pile_up(device):
    assert children.run(growth_over_uploads) < 300, "of the 1200 MiB that were uploaded"


def test_dispatches_wait_in_a_batch_of_bounded_length(device, gpu):
    x, lengths = nk.zeros(5, device=device), []
    for _ in range(200):
        nk.add(x, 1, out=x)
        lengths.append(len(gpu.runtime.queue))
    assert 1 < max(lengths) <= 64
    assert nk.to_numpy(x).tolist() == [200] * 5


def test_threads_share_the_queue(device):
    def count_up(step):
        x = nk.zeros(1000 + step % 2, device=device)
        for turn in range(1, 150):
            x = nk.add(x, nk.asarray(np.float32([step]), device=device) if turn % 7 == 0 else step)
            assert turn % 25 or set(nk.to_numpy(x)) == {turn * step}

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count_up, range(1, 5)))
