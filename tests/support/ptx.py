"""Compiles the CUDA kernels that a case takes, with no GPU."""

from unittest import mock

import nkern as nk
from nkern.cuda.runtime import compiler
from tests.targets.cuda.simulator import HostGpu, standing_in


class Compiler:
    """A loader that keeps each kernel's PTX, having assembled it, and launches nothing."""

    def __init__(self, capability):
        self.capability, self.multiprocessors = capability, 132
        self.listings = []

    def kernel(self, signature, block):
        ptx = compiler.to_ptx(signature, block.threads, block.min_blocks_per_sm, self.capability)
        assert compiler.to_cubin(ptx, self.capability).startswith(b"\x7fELF")
        self.listings.append(ptx)
        return self

    def resident(self):
        return 264

    def bind(self, plan, blocks, arguments, *maps):
        return lambda addresses, stream: None


def compiled(case, capability):
    """The PTX of each kernel that `case` takes."""
    loader = Compiler(capability)
    # A quantiser would read scales that nothing has written.
    with standing_in(HostGpu(loader)), mock.patch("nkern.ops.quantize._refuse_non_finite"):
        arrays = {name: nk.asarray(values, device="cuda") for name, values in case.inputs().items()}
        case.run(arrays)
    return loader.listings
