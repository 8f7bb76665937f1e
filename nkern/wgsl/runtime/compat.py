"""All that nkern takes from wgpu-py's internals. Without them it is slower, and times ops by the host's clock."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

_FUNCTIONS = (
    "wgpuComputePassEncoderSetPipeline",
    "wgpuComputePassEncoderSetBindGroup",
    "wgpuComputePassEncoderDispatchWorkgroups",
    "wgpuQueueGetTimestampPeriod",
)


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    offset: int
    """Of its uniform."""
    grid: tuple[int, int]
    work: int
    """See `nkern.wgsl.params.work`."""


@functools.cache
def _library() -> Any:
    try:
        from wgpu.backends.wgpu_native import _ffi

        return _ffi if all(hasattr(_ffi.lib, name) for name in _FUNCTIONS) else None
    except (ImportError, AttributeError):
        return None


def _handle(wrapper: Any) -> Any:
    """wgpu-native's own pointer, if there is one to be had."""
    found = getattr(wrapper, "_internal", None)
    return found if _library() and isinstance(found, _library().ffi.CData) else None


def encode(compute: Any, dispatches: Iterable[Dispatch]) -> None:
    """Add dispatches to an open compute pass.

    wgpu-py's wrappers watch each call for errors, at more than the call's own cost. These three only take note of
    their arguments: any error is raised later, when the pass's encoder is finished.
    """
    current = None
    if handle := _handle(compute):
        set_pipeline, set_bind_group, dispatch = (getattr(_library().lib, name) for name in _FUNCTIONS[:3])
        offsets = _library().ffi.new("uint32_t[1]")
        for pipeline, bind_group, offsets[0], (across, layers), _ in dispatches:
            if pipeline is not current:
                set_pipeline(handle, (current := pipeline)._internal)
            set_bind_group(handle, 0, bind_group._internal, 1, offsets)
            dispatch(handle, across, layers, 1)
    else:
        for pipeline, bind_group, offset, grid, _ in dispatches:
            if pipeline is not current:
                compute.set_pipeline(current := pipeline)
            compute.set_bind_group(0, bind_group, [offset])
            compute.dispatch_workgroups(*grid)


def tick_seconds(gpu: Any) -> float:
    """The unit of timestamps, or 0 if it is not known. WebGPU says nanoseconds, but wgpu leaves the driver's ticks."""
    handle = _handle(gpu.queue)
    return _library().lib.wgpuQueueGetTimestampPeriod(handle) * 1e-9 if handle else 0.0
