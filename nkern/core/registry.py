"""How a device's name leads to it. Targets are imported on first use."""

import contextlib
import re
from types import ModuleType

from nkern.core import process
from nkern.core.device import Device
from nkern.errors import DeviceError

TARGETS = {"cpu": "nkern.cpu.device", "cuda": "nkern.cuda.device", "webgpu": "nkern.wgsl.device"}
"""Each module has `count()`, `current()` and `open_device(index)`."""


_opened: dict[tuple[str, int], Device] = {}


def module_of(target: str) -> ModuleType:
    return process.imported(TARGETS[target])


def opened(target: str, index: int = 0) -> Device:
    """The device with this index, opened if this is its first use."""
    if (target, index) not in _opened:
        with process.compile_lock():
            if (target, index) not in _opened:
                _opened[target, index] = module_of(target).open_device(index)
    return _opened[target, index]


def resolve(name: object) -> Device:
    """The device called `name`, which may also be a torch.device."""
    match = re.fullmatch(r"(cpu|cuda|webgpu)(?::(\d+))?", str(name))
    if not match or (match[1] != "cuda" and int(match[2] or 0)):
        raise DeviceError(f"device is {name!r}, expected 'cpu', 'cuda', 'cuda:N' or 'webgpu'")
    target = match[1]
    return opened(target, int(match[2]) if match[2] else module_of(target).current())


def devices() -> list[str]:
    """The names of the devices that work here, such as `["cpu", "cuda:0", "webgpu"]`.

    >>> nk.devices()[0]
    'cpu'
    """
    names = []
    for target in TARGETS:
        with contextlib.suppress(DeviceError):
            for index in range(module_of(target).count()):
                with contextlib.suppress(DeviceError):  # One GPU may be too old, and the next not.
                    names.append(opened(target, index).name)
    return names


def synchronize(device: str | None = None) -> None:
    """Wait until `device` has finished its queued work; by default, every device that has been used.

    >>> nk.synchronize("cpu")
    """
    for each in list(_opened.values()) if device is None else [resolve(device)]:
        each.synchronize()
