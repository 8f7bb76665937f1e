"""Compiles the CUDA kernels that a case takes, with no GPU."""

import re
from types import SimpleNamespace

import pytest

pytest.importorskip("numba_cuda")

import nkern as nk
from nkern.cuda.runtime import compiler
from tests.support.planning import unchecked_scales
from tests.targets.cuda.simulator import HostGpu, standing_in


class Compiler:
    """A loader that assembles each kernel, keeps the PTX of those that would be launched, and launches nothing."""

    def __init__(self, capability):
        self.capability, self.multiprocessors = capability, 132
        self.listings = []

    def kernel(self, signature, block):
        ptx = compiler.to_ptx(signature, block.threads, block.min_blocks_per_sm, self.capability)
        assert compiler.to_cubin(ptx, self.capability).startswith(b"\x7fELF")

        def bind(*_):
            self.listings.append(ptx)
            return lambda words, stream: None

        return SimpleNamespace(bind=bind, resident=lambda: 264)


def compiled(case, capability):
    """The PTX of each kernel that `case` takes."""
    loader = Compiler(capability)
    with standing_in(HostGpu(loader)), unchecked_scales():
        arrays = {name: nk.asarray(values, device="cuda") for name, values in case.inputs().items()}
        case.run(arrays)
    return loader.listings


def assert_in_registers(ptx):
    """No array has gone to local memory, and every function is inlined."""
    assert not re.search(r"\.local\b|\bcall\b", ptx)
