"""Finds the best WebGPU adapter."""

from nkern.core.device import Device
from nkern.wgsl.runtime import adapter
from nkern.wgsl.runtime.adapter import refuse_forked
from nkern.wgsl.runtime.gpu import WebGpu


def count() -> int:
    refuse_forked()
    return 1


def current() -> int:
    refuse_forked()
    return 0


def open_device(index: int) -> Device:
    return WebGpu(adapter.best())
