"""A test that takes `device` runs once on each target; `@pytest.mark.on("cpu", "cuda")` names fewer."""

import gc
import os
import sys
from unittest import mock

import pytest

from nkern.core import registry
from nkern.dispatch.op import Op
from tests.support import targets

pytest.register_assert_rewrite("tests.support.checking", "tests.support.variants.judging")

# JAX would otherwise take three quarters of the GPU's memory in every worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Where the benchmarks' fla is installed, transformers would give it the float64 references, which it cannot run.
sys.modules["fla"] = None


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="every op once on each target, and the tests marked quick")
    parser.addoption("--thorough", action="store_true", help="cross every op with every dtype, width and layout")
    parser.addoption("--cases", type=int, default=240, help="how many the property test draws for each target")
    parser.addoption("--seed", type=int, default=0, help="for those cases, and the kernel variants that they share")


def pytest_configure(config):
    config.pluginmanager.register(targets.Summary())


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if listed := test.get_closest_marker("listed"):
        (cases_for,) = listed.args
        settings = [metafunc.config.getoption(name) for name in listed.kwargs.get("options", ["thorough"])]
        pairs = [
            pytest.param(target, case, marks=[pytest.mark.quick] * (case in listed.kwargs.get("quick", ())))
            for target in targets.TARGETS
            for case in cases_for(target, *settings)
        ]
        metafunc.parametrize(("target", "case"), pairs, ids=str)
    elif "target" in metafunc.fixturenames and not any("target" in m.args[0] for m in test.iter_markers("parametrize")):
        marker = test.get_closest_marker("on")
        metafunc.parametrize("target", marker.args if marker else targets.TARGETS)


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _target_of(item) == "cuda":
            item.add_marker("gpu")
    if not config.getoption("thorough"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    if config.getoption("quick"):
        items[:] = [item for item in items if _is_quick(item)]


def _is_quick(item):
    """The simulator takes a second a launch, so it gets only its listed cases."""
    return item.get_closest_marker("quick") and (_target_of(item) != "simulator" or item.get_closest_marker("listed"))


def _target_of(item):
    return item.callspec.params.get("target") if hasattr(item, "callspec") else None


def pytest_terminal_summary(terminalreporter, config):
    notes = (dict(report.user_properties) for report in terminalreporter.stats.get("passed", []))
    drawn = [note["drawn"] for note in notes if "drawn" in note]
    for target in sorted({target for target, _, _ in drawn}):
        ops, counts = zip(*((op, count) for where, op, count in drawn if where == target))
        terminalreporter.line(
            f"{target} passed {sum(counts)} different drawn cases of {len(set(ops))} ops, seed {config.option.seed}"
        )


@pytest.fixture(autouse=True)
def _frozen_heap():
    """Imports and compilations leave millions of objects, and each full collection would spend seconds on them."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def device(target, request):
    with targets.entered(target, request.node) as name:
        yield name


@pytest.fixture
def new_programs():
    with targets.planning_afresh() as programs:
        yield programs


@pytest.fixture
def temporaries(device, new_programs, monkeypatch):
    """The size of each allocation that an op makes. A program keeps the allocator that it was planned with."""
    sizes, hardware, run = [], registry.resolve(device), Op.run
    allocate = hardware.allocate

    def watched(*call):
        with mock.patch.object(hardware, "allocate", lambda size, *rest: sizes.append(size) or allocate(size, *rest)):
            return run(*call)

    monkeypatch.setattr(Op, "run", watched)
    return sizes


@pytest.fixture
def short_chunks(new_programs, monkeypatch):
    """For `linear_cross_entropy`: of 16 rows of 200 float32 logits, or 32 of 16-bit ones."""
    monkeypatch.setattr("nkern.ops.loss.chunks._MOST_BYTES", 16 << 10)
