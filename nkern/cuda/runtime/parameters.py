"""A kernel's parameters as one buffer, which the driver takes faster than a pointer to each."""

import ctypes
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from nkern.core import symbolic
from nkern.core.device import Words
from nkern.core.strides import Shape
from nkern.cuda.params.hardware import MAP_ALIGNMENT, MAP_BYTES
from nkern.cuda.runtime.driver import check
from nkern.cuda.runtime.kernel import TensorMap
from nkern.ir.plan import Plan
from nkern.jit.arguments import Arguments

_END, _BUFFER, _BUFFER_SIZE = range(3)  # The driver's CU_LAUNCH_PARAM_ markers.
_SWIZZLES = {16: "32B", 32: "64B", 64: "128B"}  # By the elements in a line.


class Parameters:
    """The tensor maps, the constants and the addresses, in that order."""

    def __init__(self, plan: Plan, arguments: Arguments, maps: tuple[TensorMap, ...]) -> None:
        layout, self._pick = arguments.packing(plan.value)
        self._size = ctypes.c_size_t(len(maps) * MAP_BYTES + layout.size)
        self._memory = ctypes.create_string_buffer(self._size.value + MAP_ALIGNMENT)
        skipped = -ctypes.addressof(self._memory) % MAP_ALIGNMENT
        start = ctypes.addressof(self._memory) + skipped
        self._pack = partial(layout.pack_into, self._memory, skipped + len(maps) * MAP_BYTES)
        self._maps = [_Map(plan, each, start + number * MAP_BYTES) for number, each in enumerate(maps)]
        entries = [_BUFFER, start, _BUFFER_SIZE, ctypes.addressof(self._size), _END]
        if maps:  # The assembler puts padding before them, so each parameter needs a pointer after all.
            words = start + len(maps) * MAP_BYTES
            entries = [start, *range(words, start + self._size.value, 8)]
        self._list = (ctypes.c_void_p * len(entries))(*entries)
        self.passed = (ctypes.addressof(self._list), 0) if maps else (0, ctypes.addressof(self._list))
        """A launch's `kernelParams` and `extra`."""

    def fill(self, words: Words) -> None:
        """For this call. The GPU's context must be current."""
        self._pack(*self._pick(words))
        for each in self._maps:
            each.fill(words)


class _Encoding:
    """A tensor map for one set of sizes. The driver encodes it when there is an address for it."""

    def __init__(self, sizes: Shape, strides: Shape, box: Shape, offset: int) -> None:
        self._sizes, self._strides, self._box, self.offset = sizes, strides, box, offset
        self._encoded: Any = None

    def at(self, address: int) -> int:
        """A pointer to the map, which holds the first address that it was given."""
        if self._encoded is None:
            returned = cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                len(self._sizes),
                address,
                [cu.cuuint64_t(size) for size in self._sizes],
                [cu.cuuint64_t(stride) for stride in self._strides],
                [cu.cuuint32_t(size) for size in self._box],
                [cu.cuuint32_t(1)] * len(self._box),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES.get(self._box[0], 'NONE')}"),
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            self._encoded = check(returned)
        return self._encoded.getPtr()


class _Map:
    """One of a kernel's parameters, and what it holds just now."""

    def __init__(self, plan: Plan, layout: TensorMap, place: int) -> None:
        self._arg, self._place, self._view = layout.arg, place, cu.CUtensorMap(place)
        self._word = plan.value(symbolic.apply(_Encoding, layout.sizes, layout.strides, layout.box, layout.offset))
        self._encoding: _Encoding | None = None
        self._address: int | None = None

    def fill(self, words: Words) -> None:
        encoding = words[self._word]
        address = words[self._arg] + encoding.offset
        if encoding is not self._encoding:
            ctypes.memmove(self._place, encoding.at(address), MAP_BYTES)
            self._encoding, self._address = encoding, None
        if address != self._address:
            check(cu.cuTensorMapReplaceAddress(self._view, address))
            self._address = address
