"""A process loads only the target that it uses, and no array library."""

import pytest

from nkern.core import registry
from tests.support import children
from tests.support.targets import HARDWARE


def modules_loaded(device):
    import sys

    import nkern as nk

    if device:
        nk.to_numpy(nk.relu(nk.zeros(4, device=device)))
    return list(sys.modules)


def test_import_loads_no_target():
    heavy = {"nkern.cpu", "nkern.cuda", "nkern.wgsl", "nkern.reference", "numba", "wgpu", "torch", "jax", "cupy"}
    heavy.add("safetensors")
    assert not heavy & set(children.run(modules_loaded, None))


@pytest.mark.on(*HARDWARE)
def test_an_op_loads_no_other_target_and_no_array_library(target, device):
    packages = {name: module.removesuffix(".device") for name, module in registry.TARGETS.items()}
    watched = {*packages.values(), "nkern.reference", "torch", "jax", "cupy"}
    assert watched & set(children.run(modules_loaded, device)) == {packages[target]}
