"""`profile` gives an event for each op that runs. How long one takes is not tested."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import nkern as nk
from nkern import reference
from tests.families.recurrence import V7, usual
from tests.support.checking import assert_close, noise, on
from tests.support.targets import HARDWARE

pytestmark = [pytest.mark.quick, pytest.mark.on(*HARDWARE)]

X = noise((64, 200))


def names(prof):
    return [event.name for event in prof.events]


@pytest.fixture
def prof(device):
    x = on(device, X)
    with nk.profile() as prof:
        y = nk.softmax(nk.silu_mul(x, nk.softmax(x)))
    nk.softmax(x)
    assert_close(y, reference.softmax(reference.silu_mul(X, reference.softmax(X))))
    return prof


def test_each_op_in_the_block_is_an_event(device, prof):
    assert names(prof) == ["softmax", "silu_mul", "softmax"]
    assert [event.bytes for event in prof.events] == [2 * X.nbytes, 3 * X.nbytes, 2 * X.nbytes]
    assert all(event.device == device and 0 < event.seconds < math.inf for event in prof.events)
    assert prof.events == prof.events


def test_the_table_sums_each_op_and_puts_the_longest_first(device, prof):
    header, *lines = (line.split() for line in prof.table().splitlines())
    assert header == ["op", "device", "calls", "time", "share", "GB/s"]
    assert sorted(line[:3] for line in lines) == [["silu_mul", device, "1"], ["softmax", device, "2"]]
    times = [sum(event.seconds for event in prof.events if event.name == line[0]) for line in lines]
    assert times[0] >= times[1]
    assert [line[-2] for line in lines] == [f"{seconds / sum(times):.0%}" for seconds in times]


def test_the_trace_is_in_chromes_format(device, prof, tmp_path):
    prof.save_chrome_trace(tmp_path / "trace.json")
    *spans, track = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert track == {"ph": "M", "name": "thread_name", "args": {"name": device}, "pid": 0, "tid": 0}
    end = 0
    for span, event in zip(spans, prof.events, strict=True):
        assert (span["ph"], span["name"], span["pid"], span["tid"]) == ("X", event.name, 0, 0)
        assert span["dur"] == pytest.approx(event.seconds * 1e6) and span["args"] == {"bytes": event.bytes}
        assert span["ts"] >= end - 1e-3
        end = span["ts"] + span["dur"]


def test_only_the_memory_that_an_op_names_is_counted(device):
    case, x = usual(V7, [3, 9]), on(device, X)
    inputs = case.inputs()
    with nk.profile() as prof:
        case.run({name: on(device, values) for name, values in inputs.items()})
        nk.take(x, on(device, [5, 7], "int32"))
        nk.softmax(x, out=x)
        nk.softmax(x[:0])
    scan = 7 * inputs["r"].nbytes + 2 * inputs["state"][:2].nbytes
    assert [event.bytes for event in prof.events] == [scan, 8 + 2 * X[:2].nbytes, 2 * X.nbytes, 0]


def test_a_graphs_ops_are_events_when_they_are_replayed(device):
    x = on(device, [0, 10])
    with nk.profile() as prof:
        with nk.capture(device) as graph:
            nk.mul(nk.add(x, 1), 2, out=x)
        assert prof.events == [] and len(prof.table().splitlines()) == 1
        graph.replay()
        graph.replay()
    assert names(prof) == ["add", "mul"] * 2
    assert_close(x, [6, 46])


def test_profiles_nest_and_see_only_their_own_thread(device):
    x = on(device, [0, 10])
    with ThreadPoolExecutor(1) as pool, nk.profile() as outer:
        nk.add(x, 1, out=x)
        with pytest.raises(nk.ShapeError), nk.profile() as inner:
            nk.mul(x, 2, out=x)
            pool.submit(nk.add, x, 1, out=x).result()
            nk.add(x, on(device, [1, 2, 3]))
    assert (names(outer), names(inner)) == (["add", "mul"], ["mul"])
    assert outer.events[1].seconds == inner.events[0].seconds
    assert_close(x, [3, 23])
