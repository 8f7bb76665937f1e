"""A transformer's state: a paged cache. The host keeps its lengths, so a backup is a number."""

import weakref

import numpy as np

import nkern as nk
from nkern.core.strides import ceil_div
from nkern.errors import ShapeError
from nkern.models import memory, moves
from nkern.models.transformer.batch import Batch, Pools, Ropes
from nkern.models.transformer.network import Network
from nkern.models.transformer.pages import PAGE_SIZE, Pages


class Memory(memory.Memory):
    """A slot writes only past its committed tokens, and shares only pages that those fill."""

    network: Network

    def __init__(self, network: Network, slots: int) -> None:
        super().__init__(network)
        self._pages = Pages(network, slots, weakref.proxy(self._graphs))
        self._backups = [0] * slots

    def reset(self, slot: int) -> None:
        with self._writing([slot]):
            self._pages.assign(slot, 0, [])

    def copy(self, op: str, src: int, dst: int) -> None:
        self._refuse_half_written(op, [src])
        length = self._committed(src)
        full, rest = divmod(length, PAGE_SIZE)
        last = self._pages.free(op, int(rest > 0))
        for pool in (pool for pair in self._pages.pools for pool in pair if rest):
            moves.copy(pool[self._pages.table[src, full]], pool[last[0]])
        with self._writing([dst]):
            self._pages.assign(dst, length, [*self._pages.table[src, :full], *last])

    def get(self, op: str, slot: int) -> np.ndarray:
        """(layers, 2, tokens, heads, channels)"""
        self._refuse_half_written(op, [slot])
        length, config = self._committed(slot), self.network.config
        found = np.empty((len(config.kinds), 2, length, config.kv_heads, config.head_size), np.float32)
        pages = self._pages.table[slot, : ceil_div(length, PAGE_SIZE)]
        for layer, index in np.ndindex(found.shape[:2]):
            pool = self._pages.pools[layer][index]
            rows = nk.to_numpy(nk.take(pool.reshape(len(pool), -1), pages))
            found[layer, index] = rows.reshape(-1, *found.shape[3:])[:length]
        return found

    def set(self, op: str, slot: int, saved: np.ndarray) -> None:
        config = self.network.config
        expected = len(config.kinds), 2, config.kv_heads, config.head_size
        if saved.shape[:2] + saved.shape[3:] != expected or saved.shape[2] > config.context:
            shape = "({}, {}, tokens, {}, {})".format(*expected)
            raise ShapeError(
                f"{op}: saved has shape {saved.shape}, expected {shape} as State.get returns, "
                f"with at most {config.context} tokens"
            )
        pages = self._pages.free(op, ceil_div(length := saved.shape[2], PAGE_SIZE))
        self._pages.widen(len(pages))
        device = self.network.device
        for layer, (k_pages, v_pages) in zip(saved, self._pages.pools if length else ()):
            both, table = nk.asarray(layer, device=device), nk.asarray(pages[None], dtype="int32", device=device)
            nk.append_kv(both[:1], both[1:], k_pages, v_pages, table, nk.zeros(1, dtype="int32", device=device))
        with self._writing([slot]):
            self._pages.assign(slot, length, pages)

    def forward(self, op: str, prompts: list[np.ndarray], slots: list[int], all_logits: bool) -> nk.Array:
        transaction = memory.Transaction(op, self, slots, private=False)
        transaction.rooms(prompts)
        logits = transaction.read(prompts, all_logits)
        transaction.commit()
        return logits

    def room(self, slot: int) -> int:
        return self.network.context - self._committed(slot)

    def reserve(self, op: str, slots: list[int], counts: list[int]) -> None:
        self._pages.reserve(op, slots, counts)

    def back_up(self, slots: list[int]) -> None:
        for slot in slots:
            self._backups[slot] = self._pages.lengths[slot]

    def _roll_back(self, slot: int, log: memory.Log) -> None:
        length = self._committed(slot)
        self._pages.assign(slot, length, self._pages.table[slot, : ceil_div(length, PAGE_SIZE)])

    def _batch_of(self, tokens: np.ndarray, lengths: np.ndarray, slots: np.ndarray) -> Batch:
        batch = Batch(lengths.tolist(), *self._cache())
        before, table = self._pages.advance(slots.tolist(), lengths.tolist())
        positions = np.repeat(before + lengths - lengths.cumsum(), lengths) + np.arange(len(tokens))
        batch.fill(tokens, positions, before, table)
        # Only a GPU's kernels are faster without pages, and there keys have the dtype of the cache already.
        batch.is_first = self.network.has_tensor_cores and not any(before)
        return batch

    def _step_of(self, rows: int) -> "_Step":
        return _Step(self._pages, rows, self._cache())

    def _cache(self) -> tuple[int, Pools, Ropes]:
        columns = self._pages.table.shape[1]
        return columns, self._pages.pools, self.network.ropes(columns * PAGE_SIZE)

    def _committed(self, slot: int) -> int:
        log = self._ahead(slot)
        return self._backups[slot] + log.committed if log else self._pages.lengths[slot]


class _Step(Batch):
    def __init__(self, pages: Pages, rows: int, cache: tuple[int, Pools, Ropes]) -> None:
        super().__init__([1] * rows, *cache)
        self._pages = pages

    def refill(self, tokens: np.ndarray, slots: list[int]) -> None:
        before, table = self._pages.advance(slots, [1] * len(slots))
        self.fill(tokens, before, before, table)
