"""A stand-in for a GPU, on host memory. Its loader decides what a launch does; the simulator's runs Python source."""

import contextlib
import sys
from unittest import mock

from nkern.core import registry
from nkern.core.device import Device
from nkern.cpu.device import Cpu
from nkern.cuda.runtime.kernel import CudaDevice
from tests.targets.cuda.simulator import memory
from tests.targets.cuda.simulator.loader import SimulatedLoader


class HostGpu(CudaDevice, Cpu):
    package, name, sums_folded_rows = CudaDevice.package, "cuda:0", CudaDevice.sums_folded_rows
    record, compiling_together = Device.record, Device.compiling_together  # The CPU's know only its own kernels.

    def __init__(self, loader):
        self.loader = loader

    def allocate(self, nbytes, stream=0):
        owner, address = super().allocate(nbytes)
        memory.watch(owner, address, nbytes)
        return owner, address


@contextlib.contextmanager
def standing_in(gpu):
    """Make `gpu` the device called "cuda"."""
    with mock.patch.dict(registry._opened, {("cuda", 0): gpu}), mock.patch("nkern.cuda.device.current", lambda: 0):
        yield


_SIMULATED = HostGpu(SimulatedLoader())


@contextlib.contextmanager
def simulated():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-5)  # The simulator polls its threads, and would hold the GIL for 5 ms each time.
    try:
        with standing_in(_SIMULATED):
            yield
    finally:
        sys.setswitchinterval(interval)
