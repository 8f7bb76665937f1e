"""What the suite's benchmarks share."""

from asv_runner.benchmarks.mark import SkipNotImplemented

import nkern as nk
from nkern import targets

DEVICES = list(targets.TARGETS)
ONE_OF_EACH_KIND = ["silu_mul", "rms_norm", "softmax", "layer_norm_bwd"]


def device_or_skip(name: str) -> targets.Device:
    try:
        return targets.resolve(name)
    except nk.DeviceError as error:
        raise SkipNotImplemented(str(error)) from None
