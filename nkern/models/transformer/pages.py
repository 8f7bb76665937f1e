"""The pages of a cache: who has which, and the pools that they lie in. Page 0 is nobody's, and takes stray writes."""

import contextlib
from typing import Any

import numpy as np

import nkern as nk
from nkern.core import registry
from nkern.core.strides import ceil_div, ceil_power
from nkern.models import moves
from nkern.models.graphs import DecodeGraphs
from nkern.models.transformer.network import Network

PAGE_SIZE = 64

_LEAST_PAGES = 8
_FIRST_TOKENS = 8192  # That a row of the table has room for. A GPU shares a few sequences' keys out by this.


class Pages:
    """A page is free if the table does not name it, so there are no counts for an interrupt to leave wrong."""

    def __init__(self, network: Network, slots: int, graphs: DecodeGraphs) -> None:
        """`graphs` are made to forget arrays that are replaced. They hold these pages, so give a weak proxy."""
        config, self._network, self._graphs = network.config, network, graphs
        self._shape = PAGE_SIZE, config.kv_heads, config.head_size
        self.table = np.zeros((slots, ceil_power(ceil_div(min(config.context, _FIRST_TOKENS), PAGE_SIZE))), np.int32)
        self.lengths = [0] * slots
        self.pools = [[self._empty(1)] * 2] * len(config.kinds)  # No kernel sees these.
        self._count = 1
        """Of the pages that every pool has."""

    def assign(self, slot: int, length: int, pages: Any) -> None:
        self.table[slot] = np.pad(np.array(pages, np.int32), (0, self.table.shape[1] - len(pages)))
        self.lengths[slot] = length

    def reserve(self, op: str, slots: list[int], counts: list[int]) -> None:
        """Give each slot the pages for so many more tokens."""
        places = []
        for slot, count in zip(slots, counts):
            held, wanted = ceil_div(self.lengths[slot], PAGE_SIZE), ceil_div(self.lengths[slot] + count, PAGE_SIZE)
            places += [(slot, column) for column in range(held, wanted)]
        if places:
            rows, columns = zip(*places)
            self.widen(max(columns) + 1)
            self.table[rows, columns] = self.free(op, len(places))

    def advance(self, slots: list[int], counts: list[int]) -> tuple[list[int], np.ndarray]:
        """Count these tokens as read. The result is each slot's length before them, and its row of the table."""
        before = [self.lengths[slot] for slot in slots]
        for slot, count in zip(slots, counts):
            self.lengths[slot] += count
        return before, self.table.take(slots, 0)

    def widen(self, columns: int) -> None:
        if columns > self.table.shape[1]:
            self._graphs.forget()
            self.table = np.pad(self.table, [(0, 0), (0, ceil_power(columns) - self.table.shape[1])])

    def free(self, op: str, count: int) -> np.ndarray:
        """So many pages, which stay free until they are put in the table."""
        is_free = np.ones(self._count, bool)
        is_free[0] = is_free[self.table] = False
        found, old = np.flatnonzero(is_free)[:count], self._count
        if lacking := count - len(found):
            self._grow(op, old + lacking)
        return np.concatenate([found, np.arange(old, old + lacking)])

    def _grow(self, op: str, least: int) -> None:
        """Each growth costs a copy and new graphs, so it takes more than is needed if it can."""
        self._graphs.forget()
        for count in (max(least + least // 4, 2 * self._count, _LEAST_PAGES), least):
            try:
                return self._resize(count)
            except MemoryError as error:
                reason = str(error)
        with contextlib.suppress(MemoryError):
            self._resize(self._count)  # What some layers did get is needed for the slots to go on.
        raise MemoryError(f"{op}: there is no room for a cache of {least * PAGE_SIZE} tokens ({reason}); reset a slot")

    def _resize(self, count: int) -> None:
        """A layer at a time, so that only one is ever held twice."""
        is_used = self.table.any()
        for layer, pair in enumerate(self.pools):
            if len(pair[0]) != count:
                resized = [self._empty(count) for _ in pair]
                # The first layer's copy is made in any case, so that it is compiled before any text.
                for old, new in zip(pair, resized) if is_used or not layer else ():
                    moves.copy(old[: self._count], new[: self._count])
                self.pools[layer] = resized
        self._count = count

    def _empty(self, count: int) -> nk.Array:
        device, dtype = registry.resolve(self._network.device), self._network.dtype
        nbytes = count * int(np.prod(self._shape)) * dtype.itemsize
        if device.max_binding_size and nbytes > device.max_binding_size:
            raise MemoryError(f"a layer's keys must fit in one binding of {device.max_binding_size} bytes")
        return nk.empty((count, *self._shape), dtype=dtype, device=device.name)
