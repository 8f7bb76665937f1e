"""Runs the source of `nkern.cuda`'s templates and kernels under Numba's simulator, on twins of the primitives."""

import builtins
import functools
import importlib.util
import operator
import struct
import types

import numpy as np
from numba.cuda.simulator.kernel import FakeCUDAKernel

from nkern.jit.arguments import Const, Function, Word, transformed
from nkern.jit.composition import Composition
from tests.targets.cuda.simulator import codes, fetching, hopper, maths, memory, mma, threads, tile, ufuncs

_TWINS = {
    f"nkern.cuda.primitives.{twin.__name__.rpartition('.')[2]}": twin
    for twin in (codes, fetching, hopper, maths, memory, mma, threads, tile, ufuncs)
}

_NUMBA = types.SimpleNamespace(cuda=types.SimpleNamespace(jit=lambda **options: lambda function: function))


@functools.cache
def _module(name):
    """A second copy of a module, whose imports find the twins."""
    if name in _TWINS:
        return _TWINS[name]
    module = types.ModuleType(name)
    module.__builtins__ = vars(builtins) | {"__import__": _import}
    exec(importlib.util.find_spec(name).loader.get_code(name), vars(module))
    return module


def _import(name, *rest):
    if name == "numba":
        return _NUMBA
    is_kernel_code = name.startswith("nkern.cuda.") and not name.startswith("nkern.cuda.params")
    return _module(name) if is_kernel_code else __import__(name, *rest)


def _unpacked(signature, packed, *picked):
    constants = struct.unpack(f"{signature.constants}q", packed)

    def value_of(leaf):
        match leaf:
            case Const(value):
                return int(value)
            case Function(name):
                module, _, function = name.rpartition(".")
                return getattr(_module(f"nkern.cuda.{module}"), function)
            case Composition():
                return lambda *given: leaf.walk(given, value_of, operator.call)
            case Word(index, real=str(dtype)):
                return np.frombuffer(packed, dtype, 1, 8 * index).reshape(1, 1)
            case Word(index, address=address):
                return constants[index] + (0 if address is None else picked[address])
        return leaf

    return transformed(signature.tree, value_of)


class SimulatedLoader:
    capability = 80  # The simulator runs one block at a time, so it has no clusters.
    multiprocessors = 2
    is_simulated = True

    def kernel(self, signature, block):
        return SimulatedKernel(block)


class SimulatedKernel:
    def __init__(self, block):
        self.block = block

    def resident(self):
        return 2

    def bind(self, plan, blocks, arguments, *maps):
        layouts = [(each.arg, plan.value((each.offset, each.sizes, each.strides, each.box))) for each in maps]
        signature, (_, pick), grid = arguments.signature, arguments.packing(plan.value), plan.value(blocks)

        def launch(words, stream):
            (given, template, *_, spans), blocks = _unpacked(signature, *pick(words)), words[grid]
            for span in spans:
                memory.check_bounds(span.address, span.nbytes)
            found = [(words[arg] + words[word][0], *words[word][1:]) for arg, word in layouts]
            states = [threads.BlockState(self.block, found) for _ in range(blocks)]

            def entry():
                with threads.running(states), np.errstate(all="ignore"):
                    template(*given)

            FakeCUDAKernel(entry, device=False)[blocks, self.block.threads]()

        return launch
