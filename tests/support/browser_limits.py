"""A plugin that grants WebGPU only what a browser does unasked: `scripts/test -p tests.support.browser_limits`.

nkern always holds itself to a browser's other limits on compute. It takes these, and timestamps, where it can.
"""

from types import SimpleNamespace

from nkern.wgsl import device
from nkern.wgsl.runtime import adapter

LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-uniform-buffer-binding-size": 64 << 10,
    "max-uniform-buffers-per-shader-stage": 12,
    "max-bind-groups": 4,
}


def held(chosen):
    """The adapter, with those limits and no optional feature."""

    def request_device_sync(required_features, required_limits):
        return chosen.request_device_sync(required_features=required_features, required_limits=required_limits | LIMITS)

    offer = {"limits": chosen.limits | LIMITS, "features": set(), "request_device_sync": request_device_sync}
    return SimpleNamespace(info=chosen.info, summary=chosen.summary, **offer)


def pytest_configure():
    device.open_device = lambda index: device.WebGpu(held(adapter.best()))
