"""CUDA work is ordered on its arguments' streams, and can be recorded in a graph.

Each test holds a stream back with a spin, and fills an input behind it: work on any other stream reads stale values.
"""

from types import SimpleNamespace

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import assert_close, noise, on

pytestmark = pytest.mark.on("cuda")

_SPIN_CYCLES = 200_000_000
X, WEIGHT = noise((64, 1024)), noise(1024, seed=1)


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    # Loading a kernel waits for every stream, which would hide a race.
    x, weight = torch.tensor(X, device="cuda"), torch.tensor(WEIGHT, device="cuda")
    nk.rms_norm(x, weight).clone().zero_()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    yield torch
    torch.cuda.synchronize()


@pytest.fixture
def cupy(device):
    return pytest.importorskip("cupy")


class Late:
    """A tensor of zeros, which gets its values only after a long wait on a stream."""

    def __init__(self, torch, values):
        self._torch, self._values = torch, torch.tensor(values, device="cuda")
        self.tensor = torch.zeros_like(self._values)
        torch.cuda.synchronize()

    def fill_on(self, stream, spins=True):
        with self._torch.cuda.stream(stream):
            self._torch.cuda._sleep(_SPIN_CYCLES if spins else 1)
            self.tensor.copy_(self._values)

    def naming(self, stream):
        """The tensor as an unknown library's array, whose interface names `stream`."""
        interface = self.tensor.__cuda_array_interface__ | {"version": 3, "stream": stream.cuda_stream}
        return SimpleNamespace(__cuda_array_interface__=interface)


def test_torchs_current_stream(torch):
    x, weight, side = Late(torch, X), torch.tensor(WEIGHT, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        nk.rms_norm(x.tensor, weight).zero_()  # Leaves a block in this stream's pool: a fresh one would synchronise.
        x.fill_on(side)
        y = nk.rms_norm(x.tensor, weight).cpu()
    assert_close(y, reference.rms_norm(X, WEIGHT))


def test_cupys_current_stream(torch, cupy):
    late, weight = Late(torch, X), cupy.asarray(WEIGHT)
    x, y = cupy.from_dlpack(late.tensor), cupy.zeros(X.shape, X.dtype)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as own:
        late.fill_on(torch.cuda.ExternalStream(own.ptr))
        assert_close(nk.rms_norm(x, weight, out=y).get(), reference.rms_norm(X, WEIGHT))


@pytest.mark.parametrize("slower", ["first", "second"])
def test_the_streams_of_two_libraries_wait_for_each_other(torch, cupy, slower):
    late, weight, y = Late(torch, X), Late(torch, WEIGHT), torch.zeros(X.shape, device="cuda")
    x, first, second = cupy.from_dlpack(late.tensor), cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    torch.cuda.synchronize()
    with first, torch.cuda.stream(second):
        late.fill_on(torch.cuda.ExternalStream(first.ptr), spins=slower == "first")
        weight.fill_on(second, spins=slower == "second")
        assert_close(nk.rms_norm(x, weight.tensor, out=y).cpu(), reference.rms_norm(X, WEIGHT))


def test_an_array_is_ordered_against_a_side_stream(torch, device):
    x, weight, side = Late(torch, X), on(device, WEIGHT), torch.cuda.Stream()
    y = nk.zeros(X.shape, device=device)
    nk.synchronize(device)
    with torch.cuda.stream(side):
        x.fill_on(side)
        nk.rms_norm(x.tensor, weight, out=y)
    assert_close(y, reference.rms_norm(X, WEIGHT))


@pytest.mark.parametrize("wrapped_by", ["nobody", "numba"])
def test_the_stream_that_an_interface_names(torch, device, wrapped_by):
    late, weight, side = Late(torch, X), on(device, WEIGHT), torch.cuda.Stream()
    x, y = late.naming(side), nk.zeros(X.shape, device=device)
    if wrapped_by == "numba":
        x = pytest.importorskip("numba.cuda").as_cuda_array(x, sync=False)
    late.fill_on(side)
    assert_close(nk.rms_norm(x, weight, out=y), reference.rms_norm(X, WEIGHT))


def test_to_numpy_waits_for_the_current_stream(torch):
    x, side = Late(torch, X), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x.fill_on(side)
        assert np.array_equal(nk.to_numpy(x.tensor), X)


def test_dlpack_makes_the_borrowers_stream_wait(torch, device):
    x, weight, side = Late(torch, X), on(device, WEIGHT), torch.cuda.Stream()
    shared, y = nk.asarray(x.tensor), nk.zeros(X.shape, device=device)
    x.fill_on(torch.cuda.default_stream())
    nk.rms_norm(shared, weight, out=y)
    with torch.cuda.stream(side):
        assert_close(torch.from_dlpack(y).cpu(), reference.rms_norm(X, WEIGHT))


def record_with_torch(torch, work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


def test_a_recorded_gradient_sees_new_values(torch):
    grad, x = torch.zeros(2, device="cuda"), torch.tensor([3.0, 4.0], device="cuda")
    nk.rms_norm_bwd(grad, x, eps=0)
    graph, (d_x, _) = record_with_torch(torch, lambda: nk.rms_norm_bwd(grad, x, eps=0))
    grad[0] = 1
    graph.replay()
    np.testing.assert_allclose(d_x.cpu().numpy(), [0.181019, -0.135765], atol=1e-6)


# Both need scratch memory: for the sums over rows, and for the totals of a row that is cut up.
GRAPH_SHAPES = [(3001, 200), (2, 2**20)]


def gradient_inputs(shape, seed):
    return [noise(size, seed=seed + number) for number, size in enumerate([shape, shape, shape[1:], shape[1:]])]


@pytest.mark.parametrize("shape", GRAPH_SHAPES, ids=str)
def test_torchs_graph(torch, shape):
    arrays = [torch.tensor(values, device="cuda") for values in gradient_inputs(shape, 0)]
    nk.layer_norm_bwd(*arrays)
    graph, results = record_with_torch(torch, lambda: nk.layer_norm_bwd(*arrays))
    for seed in (10, 20):
        inputs = gradient_inputs(shape, seed)
        for array, values in zip(arrays, inputs):
            array.copy_(torch.from_numpy(values))
        graph.replay()
        for got, want in zip(results, reference.layer_norm_bwd(*inputs)):
            assert_close(got.cpu(), want)


@pytest.mark.parametrize("shape", GRAPH_SHAPES, ids=str)
def test_cupys_graph(cupy, shape):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [cupy.asarray(values) for values in gradient_inputs(shape, 0)]
        nk.layer_norm_bwd(*arrays)
        stream.begin_capture()
        try:
            results = nk.layer_norm_bwd(*arrays)
        finally:
            graph = stream.end_capture()
        for seed in (10, 20):
            inputs = gradient_inputs(shape, seed)
            for array, values in zip(arrays, inputs):
                array.set(values)
            # CuPy's pool knows nothing of the graph: had it lent the scratch, these would now lie on it.
            bystanders = [cupy.asarray(np.ones(2**power, np.uint8)) for power in range(9, 24)]
            graph.launch(stream)
            for got, want in zip(results, reference.layer_norm_bwd(*inputs)):
                assert_close(got.get(), want)
            assert all(bystander.get().min() == bystander.get().max() == 1 for bystander in bystanders)


def test_a_replay_is_queued_on_torchs_current_stream(torch, device):
    x, weight, side = Late(torch, X), on(device, WEIGHT), torch.cuda.Stream()
    with nk.capture(device) as graph:
        y = nk.rms_norm(x.tensor, weight)
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x.fill_on(side)
        graph.replay()
        assert_close(y.cpu(), reference.rms_norm(X, WEIGHT))


def test_a_replay_is_ordered_on_the_streams_of_two_libraries(torch, cupy, device):
    x, weight, second = cupy.asarray(X), Late(torch, WEIGHT), torch.cuda.Stream()
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(second):
        with nk.capture(device) as graph:
            y = nk.rms_norm(x, weight.tensor)
        graph.replay()
        weight.fill_on(second)
        graph.replay()
        assert_close(y.get(), reference.rms_norm(X, WEIGHT))


def test_an_update_waits_for_the_ops_on_a_side_stream(torch):
    x, side, seqs = Late(torch, X), torch.cuda.Stream(), nk.Sequences([60, 4])
    state = torch.zeros((2, 1024), device="cuda")
    with torch.cuda.stream(side):
        nk.channel_mix(x.tensor, x.tensor, x.tensor, state, seqs=seqs)
        x.fill_on(side)
        nk.channel_mix(x.tensor, x.tensor, x.tensor, state, seqs=seqs)
        seqs.update([4, 60])
        assert np.array_equal(state.cpu(), X[[59, 63]])


def test_a_profile_keeps_to_torchs_current_stream(torch):
    x, weight, side = Late(torch, X), torch.tensor(WEIGHT, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side), nk.profile() as prof:
        x.fill_on(side)
        assert_close(nk.rms_norm(x.tensor, weight).cpu(), reference.rms_norm(X, WEIGHT))
    assert [(event.name, event.seconds > 0) for event in prof.events] == [("rms_norm", True)]
