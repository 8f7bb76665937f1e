"""Compiles the CUDA kernels that a case takes, with no GPU."""

from types import SimpleNamespace
from unittest import mock

import nkern as nk
from nkern.cuda.runtime import compiler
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
    # A quantiser would read scales that nothing has written.
    with standing_in(HostGpu(loader)), mock.patch("nkern.ops.quantize._refuse_non_finite"):
        arrays = {name: nk.asarray(values, device="cuda") for name, values in case.inputs().items()}
        case.run(arrays)
    return loader.listings
