"""Which of a target's templates some calls would launch, found by planning them and compiling nothing."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import nkern
from nkern.core import registry
from nkern.cpu.params import host
from tests.support.targets import planning_afresh

_PACKAGE = Path(nkern.__file__).parent
_NAME = r"templates(?:\.\w+){2,}"


def templates_of(target):
    """For Numba's targets these are the functions that launches name."""
    if target == "webgpu":
        return {file.stem for file in _PACKAGE.glob("wgsl/templates/*.wgsl")}
    folder = _PACKAGE / target
    launches = "".join(file.read_text() for file in folder.glob("launch/**/*.py") if file.stem != "fused")
    found = set(re.findall(f'"({_NAME})"', launches))
    for file in folder.glob("templates/**/*.py"):
        module = ".".join(file.relative_to(folder).with_suffix("").parts)
        entries = re.findall(r"^def (run_\w+)", file.read_text(), re.MULTILINE)
        found |= {f"{module}.{name}" for name in entries if re.search(rf'\b{name}"', launches)}
    return found if host.MULTIPLIES_PAIRS else found - {"templates.pairs.add_paired_terms"}


@contextlib.contextmanager
def only_planning(target):
    """The name of a device whose ops do nothing, and the set that gathers their templates. CUDA's is an H100."""
    found = set()

    def skip(*_):
        pass

    def note(signature):
        found.update(re.findall(_NAME, repr(signature)))
        return SimpleNamespace(launch=skip, bind=lambda *_: skip, resident=lambda: 132)

    if target == "cpu":
        idle = mock.patch("nkern.cpu.runtime.kernel._Kernel", lambda plan, bound, *_: note(bound.signature))
    elif target == "webgpu":
        runtime = registry.resolve(target).runtime
        idle = mock.patch.object(
            runtime, "prepare", lambda plan, step: found.add(step.shader().variant.template) or skip
        )
    else:
        from tests.targets.cuda.simulator import HostGpu, standing_in

        loader = mock.Mock(capability=90, multiprocessors=132, kernel=lambda signature, block: note(signature))
        idle = standing_in(HostGpu(loader))
    with idle, planning_afresh():
        yield registry.resolve(target).name, found


def unchecked_scales():
    """Where nothing runs, a quantiser would check scales that nothing has written."""
    return mock.patch("nkern.ops.quantize._refuse_non_finite")


def planned_only(check, *arguments):
    """Runs a check up to its first look at results, which nothing has written."""
    with contextlib.suppress(AssertionError), np.errstate(all="ignore"), unchecked_scales():
        check(*arguments)
