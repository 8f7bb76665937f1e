"""A finished plan, bound to the array libraries of the call that it was made for."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from nkern.arrays.layout import Layout
from nkern.arrays.libraries import Allocator, Library
from nkern.core import hooks
from nkern.core.device import Words
from nkern.core.hooks import HOOKS, Call
from nkern.ir.plan import Plan

Program = Callable[[Sequence[Any], Any, Words], Any]
"""Takes a call's arrays, options and words; allocates, launches, and returns the results."""


def bind(plan: Plan, libraries: list[Library | None]) -> tuple[Program, list[Any]]:
    """`libraries` has an entry for each given array. The program comes with the words that follow their addresses.

    The word of an allocation is its allocator's request, until the program puts its address there.
    """
    device, launches = plan.device, plan.launches()
    pick_results: Callable[[list[Any]], Any] = itemgetter(*plan.results) if plan.results else lambda held: None
    present = [(arg, library) for arg, library in enumerate(libraries) if library]
    lead = next((library for _, library in present if library.has_current_stream), None)

    def allocator(arg: int) -> tuple[Allocator, Any]:
        operand = plan.allocations[arg]
        if operand is None:
            return lambda request, stream: (None, 0), None
        layout = Layout(device, operand.dtype, operand.shape, operand.strides)
        if arg in plan.results:
            return present[0][1].allocator(layout)
        if device.has_streams and lead and lead.lends_scratch:
            return lead.allocator(layout)
        return device.allocate, layout.nbytes

    functions, requests = zip(*map(allocator, plan.allocations)) if plan.allocations else ((), ())
    allocators = list(zip(plan.allocations, functions))

    name, nbytes, written = plan.op, plan.value(plan.nbytes), plan.results + plan.updated
    holders = libraries + [present[0][1] if arg in plan.results else None for arg in plan.allocations]

    def hand_over(held: list[Any], words: Words, stream: int) -> None:
        call = Call(name, device, words[nbytes], launches, words, held, holders, len(libraries), written)
        hooks.hand_over(call, stream)

    def run(arrays: Sequence[Any], options: Any, words: Words) -> Any:
        held = [*arrays]
        for arg, allocate in allocators:
            array, words[arg] = allocate(words[arg], 0)
            held.append(array)
        if HOOKS and hooks.active():
            hand_over(held, words, 0)
        else:
            for launch in launches:
                launch(words, 0)
        return pick_results(held)

    # The arrays that may name a stream other than the one we launch on.
    other_streams = [(arg, library) for arg, library in present if library is not lead]
    index = device.index

    def run_on_stream(arrays: Sequence[Any], options: Any, words: Words) -> Any:
        stream = lead.stream(None, index) if lead else 0
        held = [*arrays]
        for arg, allocate in allocators:
            array, words[arg] = allocate(words[arg], stream)
            held.append(array)
        others = {library.stream(arrays[arg], index) for arg, library in other_streams} if other_streams else ()
        for other in others:
            device.order(other, stream)
        if HOOKS and hooks.active():
            hand_over(held, words, stream)
        else:
            for launch in launches:
                launch(words, stream)
        for other in others:
            device.order(stream, other)
        return pick_results(held)

    program = run_on_stream if device.has_streams else run
    return _guarded(program, plan.guards) if plan.guards else program, [*requests, *reversed(plan.values)]


def _guarded(program: Program, guards: list[Callable[[Words], None]]) -> Program:
    def run(arrays: Sequence[Any], options: Any, words: Words) -> Any:
        if not (HOOKS and hooks.recorder()):
            for guard in guards:
                guard(words)
        return program(arrays, options, words)

    return run
