"""A timer for WebGPU, whose yardstick must not depend on how good nkern's own copy is."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import nkern as nk
from benchmarks import compat
from nkern.bench.timer import Call, Timer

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
_MOST_WORKGROUPS = 65535


@dataclass(frozen=True, eq=False)
class _RawCopy:
    """A copy made straight through wgpu. A whole batch is encoded before the clock starts."""

    x: nk.Array
    encode: Callable[[Any, int], None]

    def __call__(self, repeats: int = 1) -> float:
        gpu, _ = compat.wgpu_buffer(self.x)
        encoder = gpu.create_command_encoder()
        self.encode(encoder, repeats)
        commands = encoder.finish()
        nk.synchronize("webgpu")
        start = time.perf_counter()
        gpu.queue.submit([commands])
        nk.synchronize("webgpu")
        return (time.perf_counter() - start) / repeats


class WebGpuTimer(Timer):
    rounds = 3
    batch_seconds = 0.015

    def copies(self, x: nk.Array) -> list[Call]:
        gpu, source = compat.wgpu_buffer(x)
        nbytes = math.ceil(x.size * x.dtype.itemsize / _QUAD_BYTES) * _QUAD_BYTES
        target = gpu.create_buffer(size=nbytes, usage="STORAGE|COPY_DST")

        def by_command(encoder: Any, repeats: int) -> None:
            for _ in range(repeats):
                encoder.copy_buffer_to_buffer(source, 0, target, 0, nbytes)

        fits = nbytes <= gpu.limits["max-storage-buffer-binding-size"]
        ways = [by_command, _by_shader(gpu, source, target)] if fits else [by_command]
        return [*super().copies(x), *(_RawCopy(x, encode) for encode in ways)]

    def seconds(self, call: Call, repeats: int) -> float:
        """Starting a batch and waiting for it take up to a millisecond, so a shorter batch's time is taken off."""
        each, few = self._mean_seconds(call, repeats), repeats // 4
        if not few:
            return each
        return max((each * repeats - self._mean_seconds(call, few) * few) / (repeats - few), each / 2)

    def _mean_seconds(self, call: Call, repeats: int) -> float:
        return call(repeats) if isinstance(call, _RawCopy) else super().seconds(call, repeats)


def _by_shader(gpu: Any, source: Any, target: Any) -> Callable[[Any, int], None]:
    pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": gpu.create_shader_module(code=_SHADER)})
    entries = [
        {"binding": binding, "resource": {"buffer": buffer, "offset": 0, "size": target.size}}
        for binding, buffer in enumerate((source, target))
    ]
    bind_group = gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    workgroups = math.ceil(target.size / _WORKGROUP_BYTES)
    layers = math.ceil(workgroups / _MOST_WORKGROUPS)

    def encode(encoder: Any, repeats: int) -> None:
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bind_group)
        for _ in range(repeats):
            compute.dispatch_workgroups(math.ceil(workgroups / layers), layers)
        compute.end()

    return encode
