"""The best WebGPU adapter as a Device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern import targets
from nkern.plan import Plan
from nkern.products import Product, Weight
from nkern.scans import Sampling, Scan, Shift
from nkern.tasks import Launch, Operand, Task
from nkern.wgsl import adapter, maps, native, products, rows, scans, tuning, work
from nkern.wgsl.adapter import refuse_forked
from nkern.wgsl.clock import Clock
from nkern.wgsl.launch import BINDING_SLACK, Runtime
from nkern.wgsl.memory import as_memory_error
from nkern.wgsl.sampling import sample_steps

_LARGEST_BINDING = 1 << 30  # It keeps every index in a shader well inside 32 bits.


class WebGpu(targets.Device):
    name = "webgpu"
    has_float64 = False
    window: int

    def __init__(self, chosen: Any) -> None:
        self._info = dict(chosen.info)
        most_work = work.MOST_IF_DISCRETE if self._info["adapter_type"] == "DiscreteGPU" else work.MOST
        self.runtime = Runtime(adapter.connect(chosen), most_work)
        self.largest = self.runtime.pool.largest
        self.is_software = self._info["adapter_type"] == "CPU"
        self.window = min(chosen.limits["max-storage-buffer-binding-size"], _LARGEST_BINDING) - BINDING_SLACK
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

    def prepare_map(self, task: Task) -> Launch:
        return self.runtime.prepare(list(maps.steps(task, self.tuning, self.window)))

    def segments(self, task: Task) -> int:
        return rows.tiling(task, self.tuning).segments

    def prepare_rows(self, task: Task) -> tuple[Launch, int]:
        steps, parts = rows.steps(task, self.tuning, self.window)
        return self.runtime.prepare(steps), parts

    def multiply(self, plan: Plan, product: Product) -> None:
        products.multiply(plan, product, self.runtime, self.tuning, self.window)

    def decode(self, plan: Plan, weight: Weight, y: Operand) -> None:
        plan.launch(self.runtime.prepare(products.decode_steps(weight, y, self.tuning, self.window)))

    def shift(self, plan: Plan, shift: Shift) -> None:
        plan.launch(self.runtime.prepare(list(scans.shift_steps(shift, self.tuning, self.window))))

    def scan(self, plan: Plan, scan: Scan) -> None:
        plan.launch(self.runtime.prepare(list(scans.scan_steps(plan, scan, self.tuning, self.window))))

    def sample(self, plan: Plan, sampling: Sampling) -> None:
        plan.launch(self.runtime.prepare(list(sample_steps(sampling, self.tuning, self.window))))

    def record(self, steps: list[tuple[Launch, list[int]]]) -> Callable[[int], None]:
        return self.runtime.record(steps)

    def timed(self, run: Callable[[], None], stream: int) -> Callable[[], float]:
        refuse_forked()
        return self._clock.timed(run) if self._clock else super().timed(run, stream)

    @functools.cached_property
    def _clock(self) -> Clock | None:
        gpu = self.runtime.gpu
        tick = native.tick_seconds(gpu) if adapter.TIMESTAMPS in gpu.features else 0.0
        return Clock(gpu, self.runtime.queue, tick) if tick > 0 else None


def count() -> int:
    refuse_forked()
    return 1


def current() -> int:
    refuse_forked()
    return 0


def open_device(index: int) -> targets.Device:
    return WebGpu(adapter.best())
