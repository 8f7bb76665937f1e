"""A rig for WebGPU, whose yardstick must not depend on how good nkern's own copy is."""

import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import nkern as nk
from nkern.bench.timer import Rig
from nkern.bench.workloads import Call
from nkern.core import registry
from nkern.core.strides import ceil_div
from nkern.wgsl.runtime.adapter import MOST_WORKGROUPS

_SHADER = """
@group(0) @binding(0) var<storage, read> x: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> y: array<vec4<u32>>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let i = id.y * grid.x * 256u + id.x;
    if i < arrayLength(&y) { y[i] = x[i]; }
}
"""
_QUAD_BYTES = 16
_WORKGROUP_BYTES = 256 * _QUAD_BYTES


class _RawCopy:
    """A copy made straight through wgpu. A whole batch is encoded before the clock starts."""

    def __init__(self, gpu: Any, encode: Callable[[Any, int], None]) -> None:
        self._gpu, self._encode = gpu, encode

    def __call__(self, repeats: int = 1) -> float:
        encoder = self._gpu.create_command_encoder()
        self._encode(encoder, repeats)
        return _seconds_to_run(self._gpu, [encoder.finish()]) / repeats


class WebGpuRig(Rig):
    rounds = 3
    batch_seconds = 0.015

    def copies(self, x: nk.Array) -> list[Call]:
        device: Any = registry.resolve(self.device)
        gpu, (source, _) = device.runtime.gpu, device.runtime.pool.locate(x._address)
        nbytes = ceil_div(x.size * x.dtype.itemsize, _QUAD_BYTES) * _QUAD_BYTES
        target = gpu.create_buffer(size=nbytes, usage="STORAGE|COPY_DST")

        def by_command(encoder: Any, repeats: int) -> None:
            for _ in range(repeats):
                encoder.copy_buffer_to_buffer(source, 0, target, 0, nbytes)

        ways = [by_command, _by_shader(gpu, source, target)] if nbytes <= device.max_binding_size else [by_command]
        return [*super().copies(x), *(_RawCopy(gpu, encode) for encode in ways)]

    def seconds(self, call: Call, repeats: int) -> float:
        return call(repeats) if isinstance(call, _RawCopy) else super().seconds(call, repeats)


class EncodedRig(WebGpuRig):
    """Encodes nkern's batches too before the clock starts, for calls that cost the host more than the GPU."""

    def seconds(self, call: Call, repeats: int) -> float:
        if isinstance(call, _RawCopy):
            return call(repeats)
        device: Any = registry.resolve(self.device)
        gpu, commands = device.runtime.gpu, []
        nk.synchronize(self.device)
        with mock.patch.object(gpu.queue, "submit", commands.extend):
            for _ in range(repeats):
                call()
            device.runtime.queue.flush()
        return _seconds_to_run(gpu, commands) / repeats


def _seconds_to_run(gpu: Any, commands: list[Any]) -> float:
    nk.synchronize("webgpu")
    start = time.perf_counter()
    gpu.queue.submit(commands)
    nk.synchronize("webgpu")
    return time.perf_counter() - start


def _by_shader(gpu: Any, source: Any, target: Any) -> Callable[[Any, int], None]:
    pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": gpu.create_shader_module(code=_SHADER)})
    entries = [
        {"binding": binding, "resource": {"buffer": buffer, "offset": 0, "size": target.size}}
        for binding, buffer in enumerate((source, target))
    ]
    bind_group = gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    workgroups = ceil_div(target.size, _WORKGROUP_BYTES)
    layers = ceil_div(workgroups, MOST_WORKGROUPS)

    def encode(encoder: Any, repeats: int) -> None:
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bind_group)
        for _ in range(repeats):
            compute.dispatch_workgroups(ceil_div(workgroups, layers), layers)
        compute.end()

    return encode
