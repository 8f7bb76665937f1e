"""Seeded inputs of RWKV-7's time mix, with a model's statistics, and the check of what comes of them."""

from collections.abc import Sequence

import numpy as np

from benchmarks.models import HEAD_SIZE
from nkern import reference
from nkern.bench.problem import require_close, tolerance_of
from nkern.bench.timer import AnyArray, Timer

STRONGEST_DECAY = -0.61
"""Of a token, as a logarithm. RWKV-7's is -exp(-0.5)."""

TABLE_ROWS = 509
_CHECKED, _MEMORY = 32, 200  # Tokens. In so many a state decays by about e to the 20th.


def tables_of(heads: int) -> dict[str, np.ndarray]:
    """Rows for tokens to be drawn from, so that a device can make the inputs itself. `w` is `log(-log_decay)`."""
    random, shape = np.random.default_rng(0), (TABLE_ROWS, heads, HEAD_SIZE)
    r, k, v, unit = random.standard_normal((4, *shape), np.float32)
    unit /= np.sqrt(np.square(unit).sum(-1, keepdims=True))
    return {"r": r, "k": k, "v": v, "w": random.uniform(-6, -0.5, shape), "a": -unit, "b": unit * random.random(shape)}


class TimeMix:
    """The inputs, a state of zeros and a gradient for `y`, on the timer's device."""

    def __init__(self, timer: Timer, sequences: int, tokens: int, heads: int, dtype: str) -> None:
        random, drawn, shape = np.random.default_rng(1), tables_of(heads), (TABLE_ROWS, heads, HEAD_SIZE)
        drawn |= {"w": -np.exp(drawn["w"]), "grad": random.standard_normal(shape, np.float32)}
        self.timer, self._tables = timer, [table.astype(dtype) for table in drawn.values()]
        self._rows = rows = random.integers(TABLE_ROWS, size=(sequences, tokens))
        *self.inputs, self.grad = (
            timer.gather(table.reshape(TABLE_ROWS, -1), rows).reshape(*rows.shape, *shape[1:]) for table in self._tables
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
