"""Finds the best WebGPU adapter, and opens it with the limits that every WebGPU implementation grants."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from nkern.errors import DeviceError

OFFSET_ALIGNMENT = 256
MOST_WORKGROUPS = 65535
MOST_THREADS = 256
MOST_BUFFERS = 8
WORKGROUP_BYTES = 16 << 10
TIMESTAMPS = "timestamp-query"

# wgpu-py would grant the adapter's own limits, and so hide what a browser or a small GPU refuses.
PORTABLE_LIMITS = {
    "max-storage-buffers-per-shader-stage": MOST_BUFFERS,
    "max-compute-workgroup-storage-size": WORKGROUP_BYTES,
    "max-compute-invocations-per-workgroup": MOST_THREADS,
    "max-compute-workgroup-size-x": MOST_THREADS,
    "max-compute-workgroups-per-dimension": MOST_WORKGROUPS,
    "min-storage-buffer-offset-alignment": OFFSET_ALIGNMENT,
    "min-uniform-buffer-offset-alignment": OFFSET_ALIGNMENT,
}

_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_NVIDIA = 0x10DE
_NO_ADAPTER = (
    "webgpu: no Vulkan, Metal or Direct3D 12 adapter was found; install your GPU's driver, or Mesa's software one "
    "(apt install mesa-vulkan-drivers, or mesa-lavapipe and libvulkan-loader from conda-forge)"
)

_forked = False


def is_forked() -> bool:
    """Whether the driver was loaded by a parent. Its threads are not inherited, so any call could wait for ever."""
    return _forked


def refuse_forked() -> None:
    if _forked:
        raise DeviceError("webgpu was opened before this process forked; start processes with the 'spawn' method")


def _note_fork() -> None:
    global _forked
    _forked = True


def best() -> Any:
    """The fastest kind of adapter here that wgpu-py's variables allow. OpenGL's are left out: they lose NaNs."""
    refuse_forked()
    try:
        import wgpu

        with _no_display_probe():
            found = wgpu.gpu.enumerate_adapters_sync()
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"webgpu: wgpu does not load ({error}); pip install wgpu") from error
    usable = [adapter for adapter in found if not adapter.info["backend_type"].startswith("OpenGL")]
    if not usable:
        raise DeviceError(_NO_ADAPTER)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    rank = {kind: place for place, kind in enumerate(_PREFERENCE)}
    return min(_asked_for(usable), key=lambda adapter: rank.get(adapter.info["adapter_type"], rank["Unknown"]))


def _asked_for(adapters: list[Any]) -> list[Any]:
    """As in wgpu-py, a name is any part of an adapter's summary, and overrules a backend."""
    if wanted := os.environ.get(variable := "WGPUPY_WGPU_ADAPTER_NAME"):
        matches = [adapter for adapter in adapters if wanted in adapter.summary]
    elif wanted := os.environ.get(variable := "WGPU_BACKEND_TYPE", "").strip():
        matches = [adapter for adapter in adapters if wanted in (adapter.info["backend_type"], "Undefined")]
    else:
        return adapters
    if not matches:
        summaries = "; ".join(adapter.summary for adapter in adapters)
        raise DeviceError(f"webgpu: {variable} is {wanted!r}, which matches no adapter that nkern can use: {summaries}")
    return matches


def connect(adapter: Any) -> Any:
    """A wgpu device with no optional feature but timestamps, where there are any."""
    features = [TIMESTAMPS] if TIMESTAMPS in adapter.features else []
    try:
        return adapter.request_device_sync(required_features=features, required_limits=PORTABLE_LIMITS)
    except RuntimeError as error:
        raise DeviceError(f"webgpu: {adapter.summary} does not open ({error}); update its driver") from error


def packs_halves(adapter: Any) -> bool:
    """Whether `pack2x16float` is known to round to nearest even and overflow to infinity. WGSL promises neither."""
    return adapter.info["vendor_id"] == _NVIDIA and adapter.info["backend_type"] == "Vulkan"


@contextlib.contextmanager
def _no_display_probe() -> Iterator[None]:
    """Mesa looks for a display to sort its devices by, and writes errors to stderr where there is none."""
    ours = "NODEVICE_SELECT" not in os.environ and "XDG_RUNTIME_DIR" not in os.environ
    if ours:
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        if ours:
            os.environ.pop("NODEVICE_SELECT", None)
