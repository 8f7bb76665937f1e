"""The checks that keep a benchmark from timing a wrong result."""

import numpy as np
import pytest

from nkern import reference
from nkern.bench.matmul import Layer, Weights
from nkern.bench.problem import Problem, WrongResult
from nkern.bench.timer import Timer, bytes_moved
from nkern.bench.workloads import WORKLOADS
from tests.support.checking import as_tuple


class PlainTimer(Timer):
    """Makes inputs without compiling anything."""

    uncached_bytes = 2**16

    def gather(self, host, rows):
        return host[rows]


@pytest.fixture(scope="module")
def problem():
    return Problem(PlainTimer("cpu"), rows=150, width=1024, dtype="float32")


@pytest.mark.parametrize(("form", "fused"), [("float32", False), ("float32", True), ("int8", False), ("nf4", True)])
def test_a_layers_check_passes_the_whole_reference_and_nothing_else(form, fused):
    weights = Weights(PlainTimer("cpu"), (50, 100), form)
    layer = Layer(weights, 70, "float32", fused=fused)
    assert len({id(next(weights.turns)) for _ in range(100)}) * weights.nbytes >= PlainTimer.uncached_bytes
    y = reference.linear(layer.x, weights.copies[-1], **layer.epilogue._asdict())
    layer.check(y)
    for wrong in (y.astype(np.float16), y[::-1], y[:, ::-1], np.concatenate([y[:-1], 0 * y[-1:]])):
        with pytest.raises(WrongResult):
            layer.check(wrong)


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_check_passes_the_whole_reference_and_nothing_else(problem, name):
    """The check works from a few distinct rows; here the reference is given all of them."""
    workload = WORKLOADS[name]
    results = as_tuple(workload.call(reference, problem.inputs(workload)))
    problem.check(workload, results)
    for spoiled in range(len(results)):
        for wrong in (0.0, np.nan):
            copies = tuple(result.copy() for result in results)
            copies[spoiled][-1] = wrong
            with pytest.raises(WrongResult):
                problem.check(workload, copies)


@pytest.mark.parametrize(("name", "passes"), [("rms_norm_pitched", 1), ("fused_add_rms_norm_bwd", 4), ("gelu_bwd", 3)])
def test_a_workload_is_given_all_its_arrays_and_their_bytes_are_counted(problem, name, passes):
    assert bytes_moved(problem.checked(WORKLOADS[name])) == pytest.approx(passes * 150 * 1024 * 4, rel=0.01)
