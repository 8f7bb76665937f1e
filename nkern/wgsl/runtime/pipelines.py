"""Turns steps into dispatches on a call's addresses, and remembers the pipelines and bind groups that takes."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from nkern.core import polynomials
from nkern.core.device import Launch
from nkern.core.strides import ceil_div
from nkern.ir.formats import NF4_BORDERS, NF4_LEVELS
from nkern.ir.operand import Operand
from nkern.wgsl.params import work
from nkern.wgsl.params.steps import WIDEST_LOAD, AccessSpec, Step, Variant
from nkern.wgsl.runtime import source
from nkern.wgsl.runtime.adapter import MOST_WORKGROUPS, OFFSET_ALIGNMENT, refuse_forked
from nkern.wgsl.runtime.compat import Dispatch
from nkern.wgsl.runtime.memory import Pool, as_memory_error, number_of
from nkern.wgsl.runtime.queue import Queue

_REMEMBERED = 8192  # Sets of addresses kept; the pool hands the same ones out again and again.

BINDING_SLACK = 2 * OFFSET_ALIGNMENT
"""How much larger than its operand a binding may be, with both ends aligned."""


class Runtime:
    """One wgpu device: its memory, its queue and its shaders."""

    def __init__(self, gpu: Any, most_work: int) -> None:
        self.gpu = gpu
        self.queue = Queue(gpu, most_work)
        self.pool = Pool(gpu, self._let_go)
        self.pipelines: dict[Variant, tuple[Any, Any]] = {}
        self._bound: dict[Any, list[Dispatch]] = {}
        self._uniform = functools.lru_cache(_REMEMBERED)(self._create_uniform)

    def prepare(self, steps: list[Step]) -> Launch:
        for step in steps:  # As on the other targets, what is prepared is compiled: for separate buffers, as is usual.
            self._pipeline(step.variant({operand.arg: operand.arg for operand in step.present}))
        pick = itemgetter(*{operand.arg for step in steps for operand in step.present})
        bound, add, identity = self._bound, self.queue.add, object()

        def launch(addresses: list[int], stream: int) -> None:
            refuse_forked()
            key = identity, pick(addresses)
            dispatches = bound.get(key)
            if dispatches is None:
                if len(bound) >= _REMEMBERED:
                    bound.clear()
                dispatches = bound[key] = [self._bind(step, addresses) for step in steps]
            add(dispatches)

        return launch

    def record(self, launches: list[tuple[Launch, list[int]]]) -> Callable[[int], None]:
        """A bind group keeps its own buffers alive, so these dispatches outlast all that is remembered here."""

        def run() -> None:
            for launch, addresses in launches:
                launch(addresses, 0)

        refuse_forked()
        repeat = self.queue.repeater(self.queue.diverted(run))

        def replay(stream: int) -> None:
            refuse_forked()
            repeat()

        return replay

    def _bind(self, step: Step, addresses: list[int]) -> Dispatch:
        operands = step.present
        variant = step.variant({operand.arg: number_of(addresses[operand.arg]) for operand in operands})
        pipeline, layout = self._pipeline(variant)
        windows, starts = zip(*(self._window(operand, addresses[operand.arg]) for operand in operands))
        resources = [{"buffer": self._uniform(step.uniform(list(starts)))}, *windows]
        entries = [{"binding": binding, "resource": resource} for binding, resource in enumerate(resources)]
        bind_group = self.gpu.create_bind_group(layout=layout, entries=entries)
        layers = ceil_div(step.workgroups, MOST_WORKGROUPS)
        grid = ceil_div(step.workgroups, layers), layers
        moving = work.BYTE * sum(max_binding_size["size"] for max_binding_size in windows)
        return Dispatch(pipeline, bind_group, grid, max(step.work, moving, work.DISPATCH))

    def _window(self, operand: Operand, address: int) -> tuple[dict[str, Any], int]:
        """The binding that covers `operand`, and where in that its first element lies."""
        buffer, offset = self.pool.locate(address)
        first, (low, high) = offset + operand.offset, operand.reach
        # The columns of an operand with no entries reach past its buffer, but a binding cannot be empty.
        start = min(max(first + low, 0), buffer.size - 1) // OFFSET_ALIGNMENT * OFFSET_ALIGNMENT
        stop = min(ceil_div(first + high, WIDEST_LOAD) * WIDEST_LOAD, buffer.size)
        return {"buffer": buffer, "offset": start, "size": stop - start}, first - start

    def _pipeline(self, variant: Variant) -> tuple[Any, Any]:
        return self.pipelines.get(variant) or self.pipelines.setdefault(variant, self._compile(variant))

    def _compile(self, variant: Variant) -> tuple[Any, Any]:
        # The layout is spelled out because an automatic one drops the bindings that a shader does not use.
        kinds = binding_types(variant)
        entries = [{"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}} for i, kind in enumerate(kinds)]
        layout = self.gpu.create_bind_group_layout(entries=entries)
        pipeline = self.gpu.create_compute_pipeline(
            layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.gpu.create_shader_module(code=wgsl_of(variant)), "entry_point": "main"},
        )
        return pipeline, layout

    def _create_uniform(self, contents: bytes) -> Any:
        with as_memory_error(len(contents)):
            buffer = self.gpu.create_buffer(size=len(contents), usage="UNIFORM|COPY_DST")
            self.queue.write_unused(buffer, 0, contents)
        return buffer

    def _let_go(self) -> None:
        self._bound.clear()
        self.queue.wait()


def binding_types(variant: Variant) -> list[str]:
    return ["uniform", *(_binding_type(spec) for spec in variant.specs if spec.dtype)]


def _binding_type(spec: AccessSpec) -> str:
    return "uniform" if spec.access == "uniform" else "storage" if spec.writable else "read-only-storage"


def wgsl_of(variant: Variant) -> str:
    """The shader's text."""
    present = [spec for spec in variant.specs if spec.dtype]
    names = {"operands": variant.specs, "present": present, "numbers": dict(variant.numbers), "axes": variant.axes}
    names |= {"specs": {spec.name: spec for spec in variant.specs}, "fits": polynomials}
    names |= {"NF4_LEVELS": NF4_LEVELS, "NF4_BORDERS": NF4_BORDERS}
    return source.render(f"templates/{variant.template}", names | dict(variant.constants))
