"""The way every op is called. A repeated call is a key, a look-up, an allocation and a launch."""

import functools
from collections.abc import Callable
from sys import modules
from typing import Any, TypeVar

from nkern.arrays import adapters
from nkern.arrays.adapters import PROBES
from nkern.arrays.layout import Layout
from nkern.arrays.libraries import Library
from nkern.core import strides
from nkern.dispatch.program import Program, bind
from nkern.errors import DeviceError, gradient_lost, kind_of
from nkern.ir.operand import Operand
from nkern.ir.plan import Overlaps, Plan

_REMEMBERED = 4096  # Programs kept; shapes that vary without end must not grow the process.
_T = TypeVar("_T")
_Found = list[tuple[Library, Layout] | None]

OPS: dict[str, "Op"] = {}
"""By their keys."""

_programs: dict[Any, Program] = {}
_collisions: dict[Any, list[tuple[int, int, int, int]]] = {}


class Op:
    """An op as the dispatcher sees it.

    `inputs` names its arrays, with "?" after those that may be None and "!" after one that it updates. The planner
    is called with a Plan, the call's options, and those arrays as keyword Operands. `variant` tells apart the ops
    behind one public function.
    """

    def __init__(
        self, name: str, planner: Callable[..., None], inputs: str, *, results: int = 1, variant: str = ""
    ) -> None:
        self.name, self.key = name, f"{name}_{variant}" if variant else name
        self.results = results
        self.inputs = [word.rstrip("?!") for word in inputs.split()]
        self.required = {word.rstrip("!") for word in inputs.split() if not word.endswith("?")}
        self._planner = planner
        self._updated = [arg for arg, word in enumerate(inputs.split()) if word.endswith("!")]
        self._names = self.inputs + (["out"] if results == 1 else [f"out[{i}]" for i in range(results)])
        OPS[self.key] = self

    def run(self, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        if getattr(modules.get("torch.compiler"), "is_dynamo_compiling", bool)():
            return self._run_traced(arrays, options, out)
        given = arrays if out is None else arrays + self._outs(out)
        descriptions: list[Any] = [self, options]
        addresses = []
        try:
            for array in given:
                description, address = PROBES[type(array)](array)
                descriptions.append(description)
                addresses.append(address)
        except (KeyError, RuntimeError):  # A type not met before, a foreign one, or an array without memory.
            pass
        else:
            key: Any = tuple(descriptions)
            overlaps: Overlaps = ()
            writes = out is not None or self._updated
            try:
                if writes:
                    overlaps = self._find_overlaps(key, given, addresses)
                    key = key, overlaps
                program = _programs.get(key)
            except TypeError:
                self._refuse_unhashable(given, addresses, options)
                raise
            if program is None:
                program = _remember(_programs, key, self._prepare(given, addresses, options, overlaps))
            if writes:
                self._claim_outs(given)
            return program(given, addresses)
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
        for arg in (*self._updated, *range(len(self.inputs), len(given))):
            if given[arg] is not None and not adapters.LIBRARIES[type(given[arg])].claim(given[arg]):
                raise ValueError(f"{self.name}: {self._names[arg]} is read-only, expected a writable array")

    def _find_overlaps(self, key: Any, given: tuple[Any, ...], addresses: list[int]) -> Overlaps:
        """The arrays that the outs and any state may overlap."""
        collisions = _collisions.get(key)
        if collisions is None:
            collisions = _remember(_collisions, key, self._find_collisions(given))
        found = [(a, b, gap) for a, b, low, high in collisions if low < (gap := addresses[a] - addresses[b]) < high]
        return tuple(found)

    def _find_collisions(self, given: tuple[Any, ...]) -> list[tuple[int, int, int, int]]:
        """For each out or state and each array before it, the distances between which their ranges of bytes meet."""
        extents = {arg: strides.extent(found[1]) for arg, found in enumerate(self._inspect(given)) if found}
        return [
            (a, b, extents[b][0] - extents[a][1], extents[b][1] - extents[a][0])
            for a in extents
            for b in extents
            if (a >= len(self.inputs) or a in self._updated) and b < a
        ]

    def _run_foreign(self, given: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        """Run under a mode of torch's, or on arrays whose types are new to us or that we can only borrow."""
        count = len(self.inputs)
        if any(map(adapters.is_tensor, given)):
            from nkern.interop.torch import tracing

            if tracing.is_intercepted(given):
                return tracing.intercepted(self, given[:count], options, out)
        admitted = tuple(
            array if array is None else adapters.admit(array, f"{self.name}: {name}")
            for name, array in zip(self._names, given)
        )
        outs = None if out is None else admitted[count] if self.results == 1 else admitted[count:]
        self._inspect(admitted)
        for array in admitted:
            PROBES[type(array)](array)  # Whatever still fails is raised here, and not tried for ever.
        results = self.run(admitted[:count], options, outs)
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

    def _prepare(
        self, given: tuple[Any, ...], addresses: list[int], options: tuple[Any, ...], overlaps: Overlaps
    ) -> Program:
        prepare = functools.partial(self._plan, self._inspect(given), addresses, options, overlaps)
        tracked = [name for name, array in zip(self._names, given) if adapters.is_tracked(array)]
        if not tracked:
            return prepare()
        from nkern.interop.torch import autograd

        if len(given) > len(self.inputs) or not autograd.is_differentiable(self):
            raise gradient_lost(f"{self.name}: {tracked[0]}")
        return autograd.tracked(self, given, options, prepare)

    def _plan(self, found: _Found, addresses: list[int], options: tuple[Any, ...], overlaps: Overlaps) -> Program:
        operands = [
            entry and Operand(name, arg, entry[1].dtype, entry[1].shape, entry[1].strides, addresses[arg] % 16)
            for arg, (name, entry) in enumerate(zip(self._names, found))
        ]
        assert found[0] is not None
        plan = Plan(self.name, found[0][1].device, operands, len(found) - len(self.inputs), overlaps)
        self._planner(plan, *options, **dict(zip(self.inputs, operands)))
        return bind(plan, [entry and entry[0] for entry in found])

    def _refuse_unhashable(self, given: tuple[Any, ...], addresses: list[int], options: tuple[Any, ...]) -> None:
        """An option that cannot be part of a key is a bad one, and its planner can say which."""
        try:
            self._prepare(given, addresses, options, ())
        except (TypeError, ValueError) as error:
            raise error from None


def _remember(memory: dict[Any, _T], key: Any, value: _T) -> _T:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
    return value
