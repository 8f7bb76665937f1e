"""`capture` records ops without running them, and a replay runs them on what their arrays then hold."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families.recurrence import V7, usual
from tests.support.checking import F32, assert_close, noise, on
from tests.support.layouts import bits
from tests.support.targets import HARDWARE

pytestmark = [pytest.mark.quick, pytest.mark.on(*HARDWARE)]


def counting(device):
    """A counter, and a graph that adds 1 to it."""
    counter = on(device, [0, 10])
    with nk.capture(device) as graph:
        nk.add(counter, 1, out=counter)
    return counter, graph


@pytest.mark.on(*HARDWARE, "simulator")
def test_nothing_runs_until_a_replay(device):
    counter, graph = counting(device)
    assert_close(counter, [0, 10])
    graph.replay()
    graph.replay()
    assert_close(counter, [2, 12])
    assert repr(graph) == f"Graph(1 ops on {device})"


@pytest.mark.parametrize("rows", [1, 700])
def test_a_replay_sees_refilled_inputs_and_gives_the_ops_own_bits(device, rows):
    """The gradient takes several launches and scratch, and 700 rows take the CPU's threads."""

    def work(module, x, weight):
        return module.rms_norm_bwd(module.linear(x, weight), x, weight[0])

    x, weight = nk.zeros((rows, 200), device=device), noise((200, 200)) / 20
    there = on(device, weight)
    with nk.capture(device) as graph:
        results = work(nk, x, there)
    for seed in (1, 2):
        nk.copy(values := noise((rows, 200), seed=seed), out=x)
        graph.replay()
        for got, eager, want in zip(results, work(nk, x, there), work(reference, values, weight)):
            assert_close(got, want)
            assert np.array_equal(bits(nk.to_numpy(got)), bits(nk.to_numpy(eager)))


@pytest.mark.parametrize("op", ["token_shift", V7])
def test_a_replay_sees_updated_sequences(device, op):
    """No result is read between the replays, so each update has to wait its turn."""
    case = usual(op, [3, 0, 9])
    inputs, seqs = case.inputs(), case.sequences()
    arrays = {name: on(device, values) for name, values in inputs.items()}
    with nk.capture(device) as graph:
        (y,) = case.run(arrays | {"seqs": seqs})
    pairs = []
    for lengths, slots in [([3, 0, 9], [0, 1, 2]), ([0, 12, 0], [1, 4, 0]), ([1, 1, 10], [4, 3, 2])]:
        seqs.update(lengths, slots)
        graph.replay()
        want, inputs["state"] = case.expected(inputs | {"seqs": seqs})
        pairs.append((nk.copy(y), want))
    for got, want in [*pairs, (arrays["state"], inputs["state"])]:
        assert_close(got, want)


def test_an_update_cannot_lead_a_graph_outside_its_state(device):
    x, seqs = on(device, noise((4, 300))), nk.Sequences([3, 1])
    with nk.capture(device) as inner:
        nk.token_shift(x, x, nk.zeros((3, 300), device=device), seqs=seqs)
        with pytest.raises(RuntimeError, match="update between replays"):
            seqs.update([2, 2])
    with nk.capture(device) as outer:
        inner.replay()
    del inner
    gc.collect()
    with pytest.raises(nk.ShapeError, match="slots holds 3, expected less than the 3 of a recorded graph's state"):
        seqs.update([2, 2], [0, 3])
    assert (seqs.lengths, seqs.slots) == ((3, 1), (0, 1))
    del outer
    gc.collect()
    seqs.update([2, 2], [0, 3])
    assert seqs.slots == (0, 3)


def test_a_graph_feeds_its_own_samples_back(device):
    successors, token = [3, 0, 1, 2], on(device, [0], "int32")
    table, number = on(device, 50 * np.eye(4)[successors]), on(device, [0.5])
    with nk.capture(device) as graph:
        nk.sample(nk.take(table, token), number, out=token)
    for want in (3, 2, 1, 0, 3):
        graph.replay()
        assert nk.to_numpy(token).tolist() == [want]


def test_a_graph_keeps_its_arrays_alive_and_no_longer(device):
    values = noise((64, 200))
    with nk.capture(device) as graph:
        x = on(device, values)
        y = nk.mul(nk.add(x, 1), 2)
    watched = weakref.ref(x)
    del x
    gc.collect()
    bystanders = [on(device, np.full_like(values, 7)) for _ in range(8)]
    graph.replay()
    assert_close(y, 2 * (values + 1))
    assert all((nk.to_numpy(bystander) == 7).all() for bystander in bystanders)
    graph.replay()
    del graph
    gc.collect()
    assert watched() is None
    assert_close(y, 2 * (values + 1))


def test_reading_while_recording_is_an_error(device):
    x = on(device, noise((4, 4)))
    with nk.capture(device):
        y = nk.relu(x)
        assert repr(y) == f"Array(shape=(4, 4), dtype=float32, device={device!r})"
        for read in (nk.to_numpy, nk.quantize_int8):
            with pytest.raises(RuntimeError, match=r"is read inside nkern\.capture"):
                read(y)


def test_an_exception_leaves_the_device_usable(device):
    x = on(device, [0, 10])
    with pytest.raises(nk.ShapeError), nk.capture(device) as broken:
        nk.add(x, 5, out=x)
        nk.add(x, on(device, [1, 2, 3]))
    with pytest.raises(RuntimeError, match="the graph is not complete"):
        broken.replay()
    assert_close(nk.add(x, 1), [1, 11])
    counter, graph = counting(device)
    graph.replay()
    assert_close(counter, [1, 11])


def test_captures_do_not_nest_but_replays_do(device):
    counter, inner = counting(device)
    with nk.capture(device) as outer:
        with pytest.raises(RuntimeError, match="already recording"), nk.capture(device):
            pass
        with pytest.raises(RuntimeError, match="the graph is not complete"):
            outer.replay()
        inner.replay()
        nk.mul(counter, 3, out=counter)
        inner.replay()
    del inner
    assert_close(counter, [0, 10])
    outer.replay()
    assert_close(counter, [4, 34])


def test_a_graph_may_have_nothing_to_launch(device):
    for rows in ([], [nk.zeros((0, 4), device=device)]):
        with nk.capture(device) as graph:
            results = [nk.relu(x) for x in rows]
        graph.replay()
        assert repr(graph) == f"Graph({len(results)} ops on {device})"


def test_other_threads_are_not_recorded(device):
    x = on(device, [0, 10])
    with ThreadPoolExecutor(1) as pool, nk.capture(device) as graph:
        nk.mul(x, 3, out=x)
        meanwhile = pool.submit(lambda: nk.to_numpy(nk.add(x, 1, out=x)).tolist()).result()
    assert meanwhile == [1, 11]
    graph.replay()
    assert_close(x, [3, 33])


@pytest.mark.on("webgpu", "cuda")
def test_a_graph_is_for_one_device(device):
    x = on(device, [1])
    with nk.capture(device):
        with pytest.raises(nk.DeviceError, match=f"relu: its arrays are on cpu, expected {device} to record"):
            nk.relu(np.ones(1, F32))
        with pytest.raises(RuntimeError, match=r"is read inside nkern\.capture"):
            nk.copy(x, out=np.ones(1, F32))


@pytest.mark.on("webgpu", "cuda")
def test_an_upload_that_narrows_happens_at_once(device):
    x = nk.zeros(2, dtype="float16", device=device)
    with nk.capture(device) as graph:
        nk.copy(np.array([1, 2], F32), out=x)
    graph.replay()
    assert_close(x, [1, 2])


def test_other_tasks_are_not_recorded(device):
    x = on(device, [0, 10])

    async def add_one():
        return nk.to_numpy(nk.add(x, 1, out=x)).tolist()

    async def record():
        earlier = asyncio.create_task(add_one())
        with nk.capture(device) as graph:
            meanwhile = await asyncio.gather(earlier, add_one())
            nk.mul(x, 3, out=x)
        return graph, meanwhile

    graph, meanwhile = asyncio.run(record())
    assert meanwhile == [[1, 11], [2, 12]]
    graph.replay()
    assert_close(x, [6, 36])
