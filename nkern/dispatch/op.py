"""The way every op is called. A repeated call is a key, a look-up, an allocation and a launch."""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from sys import modules
from typing import Any

from nkern.arrays import adapters
from nkern.arrays.adapters import LIBRARIES, PROBES
from nkern.arrays.array import Array
from nkern.arrays.layout import Layout
from nkern.arrays.libraries import Library
from nkern.core import scalars, symbolic
from nkern.core.bounded import BoundedDict
from nkern.core.symbolic import Symbol
from nkern.dispatch.cache import Geometry, ProgramCache
from nkern.dispatch.overlap import Watch
from nkern.dispatch.program import Program, bind
from nkern.errors import DeviceError, gradient_lost, kind_of
from nkern.ir.operand import Operand
from nkern.ir.plan import Overlaps, Plan
from nkern.ir.schema import SCALARS, Axes, Schema

_Found = list[tuple[Library, Layout] | None]

_programs = ProgramCache()
_watches: BoundedDict[Hashable, Watch] = BoundedDict(4096)


class Op(Schema):
    """An op that can be called."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._names = self.inputs + (["out"] if self.results == 1 else [f"out[{i}]" for i in range(self.results)])
        self._written = [*self.updated, *range(len(self.inputs), len(self._names))]
        static = [place for place, kind in enumerate(self.options.values()) if kind not in SCALARS]
        self._static: Callable[[Any], Hashable] = itemgetter(*static) if static else len

    def run(self, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        if "torch.compiler" in modules and getattr(modules["torch.compiler"], "is_dynamo_compiling", bool)():
            return self._run_traced(arrays, options, out)
        given = arrays if out is None else arrays + self._outs(out)
        descriptions: list[Any] = [self, self._static(options)]
        words = []
        try:
            for array in given:
                description, address = (None, 0) if array is None else PROBES[type(array)](array)
                descriptions.append(description)
                words.append(address)
        except (KeyError, RuntimeError):  # A type not met before, a foreign one, or an array without memory.
            pass
        else:
            writes = out is not None or self.updated
            key: Hashable = tuple(descriptions)
            overlaps: Overlaps = ()
            try:
                if writes:
                    watch = _watches.get(key) or _watches.put(key, Watch(self, given, descriptions[2:]))
                    key = watch, (overlaps := watch.overlaps(words))
                found = _programs.get(key)
            except TypeError:
                self._refuse_unhashable(given, words, options)
                raise
            if found and (values := found[1](options)) is not None:
                program = found[0]
            else:
                program, values = self._find(key, descriptions, overlaps, given, words, options)
            if writes:
                self._claim_outs(given)
            words += values
            return program(given, options, words)
        return self._run_foreign(given, options, out)

    def _run_traced(self, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        from nkern.interop.torch.tracing import traced

        return traced(self, arrays, options, out)

    def _outs(self, out: Any) -> tuple[Any, ...]:
        if self.results == 1:
            return (out,)
        if not isinstance(out, tuple | list):
            raise TypeError(f"{self.name}: out is {kind_of(out)}, expected a tuple of {self.results}")
        if len(out) != self.results:
            raise ValueError(f"{self.name}: out has {len(out)} entries, expected {self.results}")
        return tuple(out)

    def _claim_outs(self, given: tuple[Any, ...]) -> None:
        """The last check, as it tells torch that they were written."""
        for arg in self._written if len(given) > len(self.inputs) else self.updated:
            if given[arg] is not None and not LIBRARIES[type(given[arg])].claim(given[arg]):
                raise ValueError(f"{self.name}: {self._names[arg]} is read-only, expected a writable array")

    def _run_foreign(self, given: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        """Run under a trace or a mode of torch's, or on arrays whose types are new to us or that we can only borrow."""
        count = len(self.inputs)
        for array in given:
            if hasattr(type(array), "__nkern_op__"):  # A stand-in of nkern.fuse's.
                return array.__nkern_op__(self, given[:count], options, out)
        if any(map(adapters.is_jax_tracer, given)):
            from nkern.interop.jax.tracing import traced

            return traced(self, given[:count], options, out, self._rehearse)
        if any(map(adapters.is_tensor, given)):
            from nkern.interop.torch import custom_ops, tracing

            if tracing.is_intercepted(given):
                custom_ops.declare(self)
                return tracing.intercepted(self, given[:count], options, out)
        admitted = tuple(
            array if array is None else adapters.admit(array, f"{self.name}: {name}")
            for name, array in zip(self._names, given)
        )
        outs = None if out is None else admitted[count] if self.results == 1 else admitted[count:]
        self._inspect(admitted)
        for array in admitted:
            if array is not None:
                PROBES[type(array)](array)  # Whatever still fails is raised here, and not tried for ever.
        results = self.run(admitted[:count], options, outs)
        if not self.results:
            return None
        originals = {id(new): old for new, old in zip(admitted, given)}
        returned = tuple(
            originals[id(result)] if id(result) in originals else adapters.hand_back(result, given[0])
            for result in (results if self.results > 1 else [results])
        )
        return returned if self.results > 1 else returned[0]

    def _inspect(self, given: tuple[Any, ...]) -> _Found:
        """Each array's library and layout, having checked that all are usable and on one device."""
        found: _Found = []
        for name, array in zip(self._names, given):
            if array is None:
                if name in self.required:
                    raise TypeError(f"{self.name}: {name} is None, expected an array")
                found.append(None)
                continue
            library = adapters.library_of(array)
            layout = library.layout(array, f"{self.name}: {name}")
            if found and found[0] and (first := found[0][1].device) is not layout.device:
                raise DeviceError(
                    f"{self.name}: {name} is on {layout.device} but {self._names[0]} is on {first}; "
                    "move one with nkern.asarray"
                )
            found.append((library, layout))
        return found

    def _find(
        self, key: Hashable, call: list[Any], overlaps: Overlaps, given: Any, addresses: list[int], options: Any
    ) -> tuple[Program, Any]:
        """The program for a new key, and its values. `call` has the op, its static options and the descriptions."""
        descriptions = call[2:]
        kind = self, call[1], overlaps, *[each and (len(each[0]), each[2:]) for each in descriptions]
        return _programs.adapted(key, kind, descriptions, options) or _programs.planned(
            key, kind, descriptions, options, functools.partial(self._prepare, given, addresses, overlaps)
        )

    def _prepare(
        self,
        given: tuple[Any, ...],
        addresses: list[int],
        overlaps: Overlaps,
        sizes: Sequence[Geometry],
        options: Symbol,
    ) -> tuple[Program, list[Any]]:
        found = [entry and _resized(*entry, geometry) for entry, geometry in zip(self._inspect(given), sizes)]
        tracked = [name for name, array in zip(self._names, given) if adapters.is_tracked(array)]
        if tracked and (len(given) > len(self.inputs) or not self.vjp):
            raise gradient_lost(f"{self.name}: {tracked[0]}")
        if tracked:
            from nkern.interop.torch import autograd

            autograd.check_all_tensors(self, given)
        traced = [_traced(options, place, kind) for place, kind in enumerate(self.options.values())]
        program, values = self._plan(found, addresses, traced, overlaps)
        return autograd.tracked(self, program) if tracked else program, values

    def _plan(
        self, found: _Found, addresses: list[int], options: Sequence[Any], overlaps: Overlaps
    ) -> tuple[Program, list[Any]]:
        operands = [
            entry and Operand(name, arg, entry[1].dtype, entry[1].shape, entry[1].strides, addresses[arg] % 16)
            for arg, (name, entry) in enumerate(zip(self._names, found))
        ]
        assert found[0] is not None
        plan = Plan(self.name, found[0][1].device, operands, len(found) - len(self.inputs), overlaps)
        self.planner(plan, *options, **dict(zip(self.inputs, operands)))
        return bind(plan, [entry and entry[0] for entry in found])

    def _rehearse(self, layouts: list[Layout | None], options: tuple[Any, ...]) -> None:
        """Check a call that has no memory yet, and compile its kernels."""
        arrays = tuple(layout and Array._over(layout, 0, None) for layout in layouts)
        self._plan(self._inspect(arrays), [0] * len(arrays), options, ())

    def _refuse_unhashable(self, given: tuple[Any, ...], addresses: list[int], options: tuple[Any, ...]) -> None:
        """An option that cannot be part of a key is a bad one, and its planner can say which."""
        try:
            self._plan(self._inspect(given), addresses, options, ())
        except (TypeError, ValueError) as error:
            raise error from None


def _resized(library: Library, layout: Layout, geometry: Any) -> tuple[Library, Layout]:
    unit = layout.dtype.itemsize if library.counts_elements else 1
    return library, layout._replace(shape=geometry[0], strides=tuple(step * unit for step in geometry[1]))


def _traced(options: Symbol, place: int, kind: Any) -> Any:
    """An option as its planner sees it. A key takes 1.0 for 1, so where a planner may not, its type is pinned."""
    if kind in (int, int | None, *SCALARS):
        options.pin_type(place)
    option = options[place]
    if kind == Axes:
        symbolic.concrete(symbolic.apply(_types, option))
    return option if kind in SCALARS and scalars.is_number(option.value) else option.value


def _types(items: Any) -> Any:
    return items and tuple(map(type, items))
