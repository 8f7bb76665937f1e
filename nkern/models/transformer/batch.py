"""What goes with the residual stream from layer to layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.core.strides import ceil_div
from nkern.models import moves

Ropes = Mapping[str, tuple[nk.Array, nk.Array]]
"""The tables of each kind of layer."""
Pools = Sequence[Sequence[nk.Array]]
"""Each layer's pages of keys, and those of its values."""


class Batch:
    """New tokens, so many of each sequence, and the cache that they join. Sequence b has row b of `page_table`."""

    is_first = False
    """Whether attention takes its keys and values as they come, there being none before them."""

    def __init__(self, counts: Sequence[int], columns: int, pools: Pools, ropes: Ropes) -> None:
        self.pools, self.ropes = pools, ropes
        self.seqs = nk.Sequences(counts) if len(set(counts)) > 1 else None
        tokens, rows = sum(counts), len(counts)
        # One array takes one upload. Parts that start on 16 bytes take the same kernels whatever their sizes.
        shapes = [(2, 4 * ceil_div(tokens, 4)), (len(pools), 4 * ceil_div(rows, 4)), (rows, columns)]
        ends = np.cumsum([0, *(height * width for height, width in shapes)]).tolist()
        self._host = np.zeros(ends[-1], np.int32)
        self._placed = nk.empty(ends[-1], dtype="int32", device=pools[0][0].device)

        def parts(whole: Any) -> list[Any]:
            return [whole[start:stop].reshape(shape) for start, stop, shape in zip(ends, ends[1:], shapes)]

        self._parts, (by_token, lengths, self.page_table) = parts(self._host), parts(self._placed)
        self.tokens, self.lengths = by_token[0, :tokens], lengths[:, :rows]
        self.positions = by_token[1, :tokens].reshape((-1,) if self.seqs else (rows, -1))

    def fill(self, tokens: np.ndarray, positions: Any, lengths: list[int], page_table: np.ndarray) -> None:
        """`append_kv` adds to `lengths`, so each layer gets its own. Rows left over write to page 0."""
        self._host.fill(0)
        by_token, by_layer, table = self._parts
        by_token[0, : len(tokens)], by_token[1, : len(tokens)] = tokens, positions
        by_layer[:, : len(lengths)], table[: len(lengths)] = lengths, page_table
        moves.upload(self._host, self._placed)
