"""A reader finds the same files on each of the three targets."""

from pathlib import Path

import pytest

import nkern as nk

pytestmark = pytest.mark.quick

CPU, CUDA, WGSL = (Path(nk.__file__).with_name(name) for name in ("cpu", "cuda", "wgsl"))


def kernels(target):
    return {path.stem for path in (target / "kernels").glob("[a-z]*")}


def launchers(target):
    """The modules that plans call. Beside them, each target has helpers of its own."""
    return {path.stem for path in (target / "launch").glob("*.py") if "\ndef prepare(" in path.read_text("utf-8")}


@pytest.mark.parametrize("listing", [kernels, launchers])
def test_the_targets_have_the_same_files(listing):
    assert {"matmul", "sample"} < listing(CPU) == listing(CUDA) == listing(WGSL)
