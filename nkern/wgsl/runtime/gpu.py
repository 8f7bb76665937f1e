"""A WebGPU adapter as a Device."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.core.device import Device, Launch, Words
from nkern.ir.plan import Plan
from nkern.wgsl.params import tuning, work
from nkern.wgsl.params.steps import Step
from nkern.wgsl.runtime import adapter, compat
from nkern.wgsl.runtime.adapter import refuse_forked
from nkern.wgsl.runtime.clock import Clock
from nkern.wgsl.runtime.memory import as_memory_error
from nkern.wgsl.runtime.pipelines import BINDING_SLACK, Runtime

_LARGEST_BINDING = 1 << 30  # It keeps every index in a shader well inside 32 bits.


class WebGpu(Device):
    package, name = "nkern.wgsl", "webgpu"
    has_float64 = False
    reduce_depth = 1 << 13
    max_binding_size: int
    most_operands = adapter.MOST_BUFFERS - 1  # A row that is cut into splits takes one more.

    def __init__(self, chosen: Any) -> None:
        self._info = dict(chosen.info)
        most_work = work.MOST_IF_DISCRETE if self._info["adapter_type"] == "DiscreteGPU" else work.MOST
        self.runtime = Runtime(adapter.connect(chosen), most_work)
        self.largest = self.runtime.pool.largest
        self.is_software = self._info["adapter_type"] == "CPU"
        self.max_binding_size = min(chosen.limits["max-storage-buffer-binding-size"], _LARGEST_BINDING) - BINDING_SLACK
        usual = tuning.SOFTWARE if self.is_software else tuning.HARDWARE
        self.tuning = usual._replace(packs_halves=adapter.packs_halves(chosen), most_work=most_work)

    def describe(self) -> str:
        driver = " ".join(filter(None, [self._info["backend_type"], self._info["description"]]))
        return f"{self._info['device']}, {'software, ' if self.is_software else ''}through {driver}"

    def allocate(self, nbytes: int, stream: int = 0) -> tuple[object, int]:
        refuse_forked()
        return self.runtime.pool.allocate(nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        self.runtime.queue.clear(self.runtime.pool.locate(address)[0])

    def upload(self, address: int, host: np.ndarray) -> None:
        with as_memory_error(host.size):
            self.runtime.queue.write(self.runtime.pool.locate(address)[0], host)

    def download(self, address: int, host: np.ndarray) -> None:
        refuse_forked()
        with as_memory_error(host.size):
            self.runtime.queue.read(*self.runtime.pool.locate(address), host)

    def synchronize(self) -> None:
        # A forked child has queued nothing, and may be waiting for all its devices.
        if not adapter.is_forked():
            self.runtime.queue.wait()

    def launch(self, plan: Plan, steps: Iterable[Step]) -> None:
        facts = {"packs_halves": self.tuning.packs_halves}
        for step in list(steps):
            plan.launch(self.runtime.prepare(plan, replace(step, constants=step.constants | facts)))

    def record(self, steps: list[tuple[Launch, Words]]) -> Callable[[int], None]:
        return self.runtime.record(steps)

    def timed(self, run: Callable[[], None], stream: int) -> Callable[[], float]:
        refuse_forked()
        return self._clock.timed(run) if self._clock else super().timed(run, stream)

    @functools.cached_property
    def _clock(self) -> Clock | None:
        gpu = self.runtime.gpu
        tick = compat.tick_seconds(gpu) if adapter.TIMESTAMPS in gpu.features else 0.0
        return Clock(gpu, self.runtime.queue, tick) if tick > 0 else None
