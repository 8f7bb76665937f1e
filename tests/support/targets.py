"""The targets that tests run on, and the lines that end a run by saying which did."""

import contextlib
import functools
import importlib
import os
from collections import Counter
from unittest import mock

import pytest

import nkern as nk
from nkern.core import registry
from nkern.cuda.params.hardware import HOPPER
from nkern.dispatch import op as dispatch
from nkern.dispatch.cache import ProgramCache

TARGETS = ("cpu", "webgpu", "cuda", "simulator")
HARDWARE = ("cpu", "webgpu", "cuda")
"""Those fast enough for large arrays, and there for a child process."""
REQUIRED_IN_CI = ("cpu", "webgpu", "simulator", "compiler")


@functools.cache
def why_missing(target):
    try:
        if target == "simulator":
            importlib.import_module("tests.targets.cuda.simulator")
        else:
            registry.resolve(target)
    except (ImportError, nk.DeviceError) as error:
        return str(error)
    return None


@contextlib.contextmanager
def entered(target, test):
    """The name of `target`'s device, for the length of `test`, which is skipped if there is none."""
    if reason := why_missing(target):
        test.user_properties.append(("missing", (target, reason)))
        pytest.skip(f"no {target}")
    if target == "simulator":
        test.user_properties.append(("ran", (target, "the CUDA kernels' Python source under Numba's simulator")))
        with importlib.import_module("tests.targets.cuda.simulator").simulated():
            yield registry.resolve("cuda").name
    else:
        device = registry.resolve(target)
        test.user_properties.append(("ran", (target, device.describe())))
        yield device.name


def planning_afresh(*most):
    """An empty cache of programs, so that what a test has changed reaches new plans, and no plan outlives it."""
    return mock.patch.object(dispatch, "_programs", ProgramCache(*most))


@contextlib.contextmanager
def as_capability(device, capability):
    """Have a CUDA device take the kernels of another GPU, or skip the test. The simulator can stand in for any."""
    loader = registry.resolve(device).loader
    is_unable = loader.capability != HOPPER if capability == HOPPER else loader.capability < capability
    if is_unable and not getattr(loader, "is_simulated", False):
        pytest.skip(f"this GPU cannot run the kernels of sm_{capability}")
    with mock.patch.object(loader, "capability", capability), planning_afresh():
        yield


@contextlib.contextmanager
def as_older(device, capability):
    """Have a CUDA device take the kernels of an older GPU, assembled for its own."""
    loader = registry.resolve(device).loader
    older = mock.patch.object(loader, "capability", min(capability, loader.capability))
    with older, planning_afresh():
        yield


class Summary:
    """A plugin that reads only reports, which is all that reaches it from xdist's workers."""

    def __init__(self):
        self.passed = Counter()
        self.ran = {}
        self.missing = {}
        self.lacking = []

    def pytest_runtest_logreport(self, report):
        notes = dict(report.user_properties)
        if "compiles" in report.keywords and report.skipped:
            notes["missing"] = "compiler", report.longrepr[2]
        elif "compiles" in report.keywords:
            notes["ran"] = "compiler", "CUDA compiled for sm_80 and sm_90"
        if "missing" in notes:
            self.missing.update([notes["missing"]])
        if "ran" in notes and report.when == "call" and not report.skipped:
            self.ran.update([notes["ran"]])
            self.passed[notes["ran"][0]] += report.passed

    def pytest_sessionfinish(self, session):
        config = session.config
        if not os.environ.get("CI") or config.option.collectonly or hasattr(config, "workerinput"):
            return
        chosen = config.option.keyword or config.option.markexpr or config.args_source == config.ArgsSource.ARGS
        absent = (target for target in REQUIRED_IN_CI if target not in self.ran)
        self.lacking = [target for target in absent if target in self.missing or not chosen]
        if self.lacking:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("targets")
        for target in (*TARGETS, "compiler"):
            if target in self.ran:
                outcome = f"{self.ran[target]}; tests passed: {self.passed[target]}"
            else:
                outcome = f"did not run: {self.missing.get(target, 'no test selected')}"
            terminalreporter.line(f"{target:<10} {outcome}")
        if self.lacking:
            terminalreporter.line(f"FAILED: CI requires {', '.join(self.lacking)}", red=True)
