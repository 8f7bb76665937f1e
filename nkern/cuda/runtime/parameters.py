"""A kernel's parameters as one buffer, which the driver takes faster than a pointer to each."""

import ctypes
import struct

from cuda.bindings import driver as cu

from nkern.cuda.params.hardware import MAP_ALIGNMENT, MAP_BYTES
from nkern.cuda.runtime.driver import check
from nkern.cuda.runtime.kernel import TensorMap
from nkern.jit.arguments import Arguments

_END, _BUFFER, _BUFFER_SIZE = range(3)  # The driver's CU_LAUNCH_PARAM_ markers.


class Parameters:
    """The tensor maps, the constants and the addresses, in that order."""

    def __init__(self, arguments: Arguments, maps: tuple[TensorMap, ...]) -> None:
        fixed = bytes(len(maps) * MAP_BYTES) + arguments.constants
        self._size = ctypes.c_size_t(len(fixed) + 8 * arguments.signature.addresses)
        self._memory = ctypes.create_string_buffer(self._size.value + MAP_ALIGNMENT)
        skipped = -ctypes.addressof(self._memory) % MAP_ALIGNMENT
        start, self._addresses_at = ctypes.addressof(self._memory) + skipped, skipped + len(fixed)
        ctypes.memmove(start, fixed, len(fixed))
        self._pick, self._pack = arguments.pick, struct.Struct(f"{arguments.signature.addresses}Q").pack_into
        self._maps = [_Map(layout, start + number * MAP_BYTES) for number, layout in enumerate(maps)]
        entries = [_BUFFER, start, _BUFFER_SIZE, ctypes.addressof(self._size), _END]
        if maps:  # The assembler puts padding before them, so each parameter needs a pointer after all.
            words = start + len(maps) * MAP_BYTES
            entries = [start, *range(words, start + self._size.value, 8)]
        self._list = (ctypes.c_void_p * len(entries))(*entries)
        self._passed = (ctypes.addressof(self._list), 0) if maps else (0, ctypes.addressof(self._list))

    def filled(self, addresses: list[int]) -> tuple[int, int]:
        """A launch's `kernelParams` and `extra`, for these addresses. The GPU's context must be current."""
        self._pack(self._memory, self._addresses_at, *self._pick(addresses))
        for each in self._maps:
            each.point_at(addresses)
        return self._passed


class _Map:
    def __init__(self, layout: TensorMap, place: int) -> None:
        self._layout, self._place = layout, place
        self._view = cu.CUtensorMap(place)
        self._address: int | None = None

    def point_at(self, addresses: list[int]) -> None:
        address = addresses[self._layout.arg] + self._layout.offset
        if self._address is None:
            encoded = check(self._encode(address))
            ctypes.memmove(self._place, encoded.getPtr(), MAP_BYTES)
        elif address != self._address:
            check(cu.cuTensorMapReplaceAddress(self._view, address))
        self._address = address

    def _encode(self, address: int) -> tuple[object, ...]:
        layout = self._layout
        return cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(layout.sizes),
            address,
            [cu.cuuint64_t(size) for size in layout.sizes],
            [cu.cuuint64_t(stride) for stride in layout.strides],
            [cu.cuuint32_t(size) for size in layout.box],
            [cu.cuuint32_t(1)] * len(layout.box),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
