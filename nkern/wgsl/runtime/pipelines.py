"""Turns steps into dispatches on a call's addresses, and remembers the pipelines and bind groups that takes."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from nkern.core import polynomials, symbolic
from nkern.core.bounded import BoundedDict
from nkern.core.device import Launch, Words
from nkern.core.strides import ceil_div
from nkern.ir.formats import NF4_BORDERS
from nkern.ir.plan import Plan
from nkern.ir.task import PASS_BYTES
from nkern.wgsl.params import work
from nkern.wgsl.params.steps import WIDEST_LOAD, AccessSpec, Shader, Step, Variant
from nkern.wgsl.runtime import source
from nkern.wgsl.runtime.adapter import MOST_WORKGROUPS, OFFSET_ALIGNMENT, refuse_forked
from nkern.wgsl.runtime.compat import Dispatch
from nkern.wgsl.runtime.memory import Pool, number_of
from nkern.wgsl.runtime.queue import Queue

_REMEMBERED = 8192  # Sets of addresses kept; the pool hands the same ones out again and again.
_WORD, _WINDOW = struct.Struct("I"), struct.Struct("=qq")

BINDING_SLACK = 2 * OFFSET_ALIGNMENT
"""How much larger than its operand a binding may be, with both ends aligned."""


@dataclass(slots=True)
class _Binding:
    """A step on one set of addresses, and the dispatch for the uniform that it last had."""

    pipeline: Any
    bind_group: Any
    uniforms: Any
    """The buffer that it has them in."""
    starts: list[tuple[int, int]]
    """For each operand that does not start where its binding does: the place in the uniform, and how far in."""
    contents: bytes = b""
    dispatch: Any = None


class Runtime:
    """One wgpu device: its memory, its queue and its shaders."""

    def __init__(self, gpu: Any, most_work: int) -> None:
        self.gpu = gpu
        self.queue = Queue(gpu, most_work)
        self.pool = Pool(gpu, self._let_go)
        self.pipelines: dict[Variant, tuple[Any, Any]] = {}
        self._bindings: BoundedDict[Any, _Binding] = BoundedDict(_REMEMBERED)

    def prepare(self, plan: Plan, step: Step) -> Launch:
        shader = step.shader()
        self._pipeline(shader.among(shader.args))  # What is prepared is compiled: for separate buffers, as is usual.
        assert plan.device.max_binding_size
        start_places, most = step.start_places(), plan.device.max_binding_size + BINDING_SLACK
        reaches = [operand.reach for operand in step.present]
        firsts = [number for operand, (low, _) in zip(step.present, reaches) for number in (operand.offset, low)]
        windows = plan.value(symbolic.packed(("q", number) for number in firsts))  # Bytes keep their hash.
        layers = ceil_div(step.workgroups, MOST_WORKGROUPS) if step.workgroups > MOST_WORKGROUPS else 1
        moving = work.BYTE * sum(high - low for low, high in reaches)
        effort = symbolic.apply(max, step.work, moving, work.DISPATCH)
        size, uniform = plan.value(((ceil_div(step.workgroups, layers), layers), effort)), plan.value(step.uniform())
        pick, bindings, queue = itemgetter(plan.value(object()), windows, *shader.args), self._bindings, self.queue
        uniforms, lock, add = queue.uniforms, queue.lock, queue.add

        def launch(words: Words, stream: int) -> None:
            refuse_forked()
            place, contents = pick(words), words[uniform]
            with lock:
                binding = bindings.get(place)
                if binding is None or binding.contents != contents:
                    uniforms.make_room(len(contents))
                    if binding is None or binding.uniforms is not uniforms.buffer:
                        binding = bindings.put(place, self._bind(shader, place[1:], start_places, len(contents), most))
                    offset = uniforms.add(_with_starts(contents, binding.starts) if binding.starts else contents)
                    binding.dispatch = Dispatch(binding.pipeline, binding.bind_group, offset, *words[size])
                    binding.contents = contents
                add(binding.dispatch)

        return launch

    def record(self, launches: list[tuple[Launch, Words]]) -> Callable[[int], None]:
        """A bind group keeps its own buffers alive, so these dispatches outlast all that is remembered here."""

        def run() -> None:
            for launch, words in launches:
                launch(words, 0)

        refuse_forked()
        repeat = self.queue.repeater(self.queue.diverted(run))

        def replay(stream: int) -> None:
            refuse_forked()
            repeat()

        return replay

    def _bind(self, shader: Shader, picked: Any, start_places: list[int], uniform_bytes: int, most: int) -> _Binding:
        """A binding runs on to the end of its buffer if it may, so that it serves any number of rows."""
        windows, *addresses = picked
        variant, uniforms = shader.among([number_of(address) for address in addresses]), self.queue.uniforms.buffer
        resources, starts = [{"buffer": uniforms, "offset": 0, "size": uniform_bytes}], []
        present = [spec for spec in variant.specs if spec.dtype]
        for spec, address, (offset, low), place in zip(present, addresses, _WINDOW.iter_unpack(windows), start_places):
            buffer, first = self.pool.locate(address)
            first += offset
            # The columns of an operand with no entries reach past its buffer, but a binding cannot be empty.
            start = min(max(first + low, 0), buffer.size - 1) // OFFSET_ALIGNMENT * OFFSET_ALIGNMENT
            size = min(buffer.size - start, spec.vec * WIDEST_LOAD if spec.access == "uniform" else most)
            resources.append({"buffer": buffer, "offset": start, "size": size // WIDEST_LOAD * WIDEST_LOAD})
            starts += [(place, (first - start) * 8 // spec.bits % (1 << 32))] if first != start else []
        pipeline, layout = self._pipeline(variant)
        entries = [{"binding": binding, "resource": resource} for binding, resource in enumerate(resources)]
        return _Binding(pipeline, self.gpu.create_bind_group(layout=layout, entries=entries), uniforms, starts)

    def _pipeline(self, variant: Variant) -> tuple[Any, Any]:
        return self.pipelines.get(variant) or self.pipelines.setdefault(variant, self._compile(variant))

    def _compile(self, variant: Variant) -> tuple[Any, Any]:
        # The layout is spelled out because an automatic one drops the bindings that a shader does not use.
        buffers = [{"type": kind, "has_dynamic_offset": i == 0} for i, kind in enumerate(binding_types(variant))]
        entries = [{"binding": i, "visibility": "COMPUTE", "buffer": buffer} for i, buffer in enumerate(buffers)]
        layout = self.gpu.create_bind_group_layout(entries=entries)
        pipeline = self.gpu.create_compute_pipeline(
            layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.gpu.create_shader_module(code=wgsl_of(variant)), "entry_point": "main"},
        )
        return pipeline, layout

    def _let_go(self) -> None:
        with self.queue.lock:
            self._bindings.clear()
        self.queue.wait()


def _with_starts(contents: bytes, starts: list[tuple[int, int]]) -> bytes:
    changed = bytearray(contents)
    for place, start in starts:
        _WORD.pack_into(changed, place, start)
    return bytes(changed)


def binding_types(variant: Variant) -> list[str]:
    return ["uniform", *(_binding_type(spec) for spec in variant.specs if spec.dtype)]


def _binding_type(spec: AccessSpec) -> str:
    return "uniform" if spec.access == "uniform" else "storage" if spec.writable else "read-only-storage"


def wgsl_of(variant: Variant) -> str:
    """The shader's text."""
    present = [spec for spec in variant.specs if spec.dtype]
    names = {"operands": variant.specs, "present": present, "numbers": dict(variant.numbers), "axes": variant.axes}
    names |= {"specs": {spec.name: spec for spec in variant.specs}, "fits": polynomials}
    names |= {"NF4_BORDERS": NF4_BORDERS, "PASS_BYTES": PASS_BYTES, "spacing": 1, "activation": ""}
    return source.render(f"templates/{variant.template}", names | dict(variant.constants))
