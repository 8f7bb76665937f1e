"""Seeded inputs for attention, and the checks of its results, for the suite and the comparison with peers.

Each token is one of a few random ones, so that a device makes gigabytes itself. The reference works out the last few
queries of the last sequence's last group of heads.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nkern as nk
from nkern import reference
from nkern.bench.problem import require_close, tolerance_of
from nkern.bench.timer import AnyArray, Call, Timer

PAGE_SIZE = 16
_DISTINCT = 127
_CHECKED = 8


class Sizes(NamedTuple):
    sequences: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int


class _Tokens:
    def __init__(self, timer: Timer, dtype: str, shape: tuple[int, int, int, int], seed: int) -> None:
        random, self._timer, self._shape = np.random.default_rng(seed), timer, shape
        self._table = random.standard_normal((_DISTINCT + 1, *shape[2:]), np.float32).astype(dtype)
        self._table[_DISTINCT] = 0
        self.picks = random.integers(_DISTINCT, size=shape[:2])

    def on_device(self, picks: np.ndarray | None = None) -> AnyArray:
        picks = self.picks if picks is None else picks
        return self._timer.gather(self._table.reshape(_DISTINCT + 1, -1), picks).reshape(*self._shape)

    def on_host(self, picks: np.ndarray, heads: int) -> np.ndarray:
        """As one sequence, with the last heads."""
        return self._table[:, -heads:][picks.ravel()][None]


class Dense:
    """Calls that return y, or with `backward` `(d_q, d_k, d_v)`, and the check of those."""

    def __init__(self, timer: Timer, sizes: Sizes, dtype: str, causal: bool, window: int | None = None) -> None:
        self.timer, self.sizes, self._tolerance = timer, sizes, tolerance_of(dtype)
        self.options: dict[str, Any] = {"causal": causal, "window": window}
        count, queries, keys, heads, kv_heads, size = sizes
        shapes = [(count, queries, heads, size), *[(count, keys, kv_heads, size)] * 2, (count, queries, heads, size)]
        self._tokens = [_Tokens(timer, dtype, shape, seed) for seed, shape in enumerate(shapes)]
        self.q, self.k, self.v, self.grad = (tokens.on_device() for tokens in self._tokens)

    def flops(self, backward: bool = False) -> int:
        """Of two products over the keys that are seen, and five more for the gradients."""
        count, queries, keys, heads, _, size = self.sizes
        places, reach = np.arange(keys - queries, keys), self.options["window"] or keys
        seen = np.minimum(places + (1 if self.options["causal"] else reach), keys) - np.maximum(places - reach + 1, 0)
        return int(seen.sum()) * count * heads * size * (14 if backward else 4)

    def forward(self, **given: Any) -> Any:
        return nk.attention(self.q, self.k, self.v, **self.options, **given)

    def backward(self, grad: AnyArray) -> Any:
        """The forward pass too."""
        return nk.attention_bwd(grad, self.q, self.k, self.v, *self.forward(return_lse=True), **self.options)

    def check_forward(self, y: AnyArray, slack: float = 1) -> None:
        self._require(y[:, -_CHECKED:], reference.attention(*self._few()[:3], **self.options), slack)

    def check_backward(self, backward: Call, slack: float = 1) -> None:
        """It is given a gradient that is 0 but for the last queries."""
        picks = self._tokens[3].picks.copy()
        picks[:, :-_CHECKED] = _DISTINCT
        d_q, d_k, d_v = backward(self._tokens[3].on_device(picks))
        *arrays, grad = self._few()
        results = reference.attention(*arrays, return_lse=True, **self.options)
        expected = reference.attention_bwd(grad, *arrays, *results, **self.options)
        for found, wanted in zip((d_q[:, -_CHECKED:], d_k, d_v), expected):
            self._require(found, wanted, slack)

    def _few(self) -> list[np.ndarray]:
        group = self.sizes.heads // self.sizes.kv_heads
        parts = zip(self._tokens, (-_CHECKED, 0, 0, -_CHECKED), (group, 1, 1, group))
        return [tokens.on_host(tokens.picks[-1, first:], heads) for tokens, first, heads in parts]

    def _require(self, found: AnyArray, expected: np.ndarray, slack: float) -> None:
        require_close(self.timer.fetch(found[-1:, :, -expected.shape[2] :]), expected, slack * self._tolerance)


class Paged:
    """Full slots, whose pages are scattered. The calls rotate through `copies` of them, which may outgrow a cache."""

    def __init__(self, timer: Timer, sizes: Sizes, dtype: str, least_bytes: int = 0) -> None:
        count, queries, keys, heads, kv_heads, size = self.sizes = sizes
        self.timer, self._tolerance, columns = timer, tolerance_of(dtype), -(-keys // PAGE_SIZE)
        self.nbytes = 2 * count * keys * kv_heads * size * np.dtype(dtype).itemsize
        self.copies = max(-(-least_bytes // self.nbytes), 1)
        pages = self.copies * count * columns
        shapes = [(count, queries, heads, size), *[(pages, PAGE_SIZE, kv_heads, size)] * 2]
        self._tokens = [_Tokens(timer, dtype, shape, seed) for seed, shape in enumerate(shapes)]
        self.q, self.k_pages, self.v_pages = (tokens.on_device() for tokens in self._tokens)
        self._tables = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(self.copies, count, -1)
        self.tables, self.lengths = list(map(timer.put, self._tables)), timer.put(np.full(count, keys, np.int32))

    def checked(self) -> Call:
        """It allocates its result, unless it is given `out`."""
        attend, tables = partial(nk.paged_attention, self.q, self.k_pages, self.v_pages), itertools.cycle(self.tables)
        q, *pools = self._tokens
        group, places = self.sizes.heads // self.sizes.kv_heads, self._tables[0, -1]
        k, v = (pool.on_host(pool.picks[places].ravel()[: self.sizes.keys], 1) for pool in pools)
        expected = reference.attention(q.on_host(q.picks[-1], group), k, v, causal=True)
        found = attend(self.tables[0], self.lengths)[-1:, :, -group:]
        require_close(self.timer.fetch(found), expected, self._tolerance)
        return lambda **out: attend(next(tables), self.lengths, **out)

    def appender(self) -> Call:
        """A call that makes room for the queries' first heads in each slot, and appends them as k and v."""
        (_, tokens, keys, _, kv_heads, _), table = self.sizes, self.tables[0]
        new, before = self.q[:, :, :kv_heads], self.timer.put(np.full(len(self._tables[0]), keys - tokens, np.int32))

        def append() -> None:
            nk.append_kv(new, new, self.k_pages, self.v_pages, table, nk.copy(before, out=self.lengths))

        append()
        page, row = divmod(keys - 1, PAGE_SIZE)
        for pages in self.k_pages, self.v_pages:
            found, expected = pages[int(self._tables[0, -1, page]), row], self.timer.fetch(new[-1, -1])
            require_close(self.timer.fetch(found), expected.astype(np.float64), 0)
        return append
