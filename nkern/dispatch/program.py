"""A finished plan, bound to the array libraries of the call that it was made for."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from nkern.arrays.layout import Layout
from nkern.arrays.libraries import Allocator, Library
from nkern.core import hooks
from nkern.core.hooks import HOOKS, Call
from nkern.ir.plan import Plan

Program = Callable[[Sequence[Any], list[int]], Any]
"""Takes a call's arrays and their addresses; allocates, launches, and returns the results."""


def bind(plan: Plan, libraries: list[Library | None]) -> Program:
    """`libraries` has an entry for each given array."""
    device, launches, pick_results = plan.device, plan.launches(), itemgetter(*plan.results)
    present = [(arg, library) for arg, library in enumerate(libraries) if library]
    lead = next((library for _, library in present if library.has_current_stream), None)

    def allocator(arg: int) -> Allocator:
        operand = plan.allocations[arg]
        if operand is None:
            return lambda stream: (None, 0)
        layout = Layout(device, operand.dtype, operand.shape, operand.strides)
        if arg in plan.results:
            return present[0][1].allocator(layout)
        if device.has_streams and lead and lead.lends_scratch:
            return lead.allocator(layout)
        size = layout.nbytes
        return lambda stream: device.allocate(size, stream)

    allocators = [allocator(arg) for arg in plan.allocations]

    name, nbytes, written = plan.op, plan.nbytes, plan.results + plan.updated
    holders = libraries + [present[0][1] if arg in plan.results else None for arg in plan.allocations]

    def hand_over(held: list[Any], addresses: list[int], stream: int) -> None:
        hooks.hand_over(Call(name, device, nbytes, launches, addresses, held, holders, len(libraries), written), stream)

    def run(arrays: Sequence[Any], addresses: list[int]) -> Any:
        held = list(arrays)
        for allocate in allocators:
            array, address = allocate(0)
            held.append(array)
            addresses.append(address)
        if HOOKS and hooks.active():
            hand_over(held, addresses, 0)
        else:
            for launch in launches:
                launch(addresses, 0)
        return pick_results(held)

    # The arrays that may name a stream other than the one we launch on.
    other_streams = [(arg, library) for arg, library in present if library is not lead]
    index = device.index

    def run_on_stream(arrays: Sequence[Any], addresses: list[int]) -> Any:
        stream = lead.stream(None, index) if lead else 0
        held = list(arrays)
        for allocate in allocators:
            array, address = allocate(stream)
            held.append(array)
            addresses.append(address)
        others = {library.stream(arrays[arg], index) for arg, library in other_streams} if other_streams else ()
        for other in others:
            device.order(other, stream)
        if HOOKS and hooks.active():
            hand_over(held, addresses, stream)
        else:
            for launch in launches:
                launch(addresses, stream)
        for other in others:
            device.order(stream, other)
        return pick_results(held)

    return run_on_stream if device.has_streams else run
