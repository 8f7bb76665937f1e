"""Seeded inputs of RWKV-7's time mix, with a model's statistics, and the check of what comes of them."""

from collections.abc import Sequence

import numpy as np

from nkern import reference
from nkern.bench.problem import require_close, tolerance_of
from nkern.bench.timer import AnyArray, Timer

HEAD_SIZE = 64
STRONGEST_DECAY = -0.61
"""Of a token, as a logarithm. RWKV-7's is -exp(-0.5)."""

_TABLE_ROWS = 509
_CHECKED, _MEMORY = 32, 200  # Tokens. In so many a state decays by about e to the 20th.


class TimeMix:
    """Each token is a row of some tables, so that the device makes the inputs itself. The state starts at zero."""

    def __init__(self, timer: Timer, sequences: int, tokens: int, heads: int, dtype: str) -> None:
        random, shape = np.random.default_rng(0), (_TABLE_ROWS, heads, HEAD_SIZE)
        r, k, v, unit, grad = random.standard_normal((5, *shape), np.float32)
        unit /= np.sqrt(np.square(unit).sum(-1, keepdims=True))
        drawn = r, k, v, -np.exp(random.uniform(-6, -0.5, shape)), -unit, unit * random.random(shape), grad
        self.timer, self._tables = timer, [table.astype(dtype) for table in drawn]
        self._rows = rows = random.integers(_TABLE_ROWS, size=(sequences, tokens))
        *self.inputs, self.grad = (
            timer.gather(table.reshape(_TABLE_ROWS, -1), rows).reshape(*rows.shape, *shape[1:])
            for table in self._tables
        )
        self.state = timer.put(np.zeros((sequences, heads, HEAD_SIZE, HEAD_SIZE), np.float32))

    @property
    def input_bytes(self) -> int:
        """With the state."""
        by_token = sum(table[0].nbytes for table in self._tables[:-1]) * self._rows.size
        return by_token + len(self._rows) * self._tables[0][0].size * HEAD_SIZE * 4

    def check(self, results: Sequence[AnyArray], slack: float = 1) -> None:
        """`y` and the inputs' gradients, at both ends of one head's sequence, where far tokens do not matter."""
        span = _CHECKED + _MEMORY
        for window, checked in [(slice(span), slice(_CHECKED)), (slice(-span, None), slice(-_CHECKED, None))]:
            *inputs, grad = (table[:, -1:][self._rows[-1:, window]] for table in self._tables)
            arrays = *inputs, np.zeros((1, 1, HEAD_SIZE, HEAD_SIZE))
            expected = reference.time_mix_v7(*arrays)[0], *reference.time_mix_v7_bwd(grad, *arrays)[:-1]
            for found, want in zip(results, expected):
                require_close(
                    self.timer.fetch(found[-1:, checked, -1:]), want[:, checked], slack * tolerance_of(grad.dtype)
                )
