"""Drawing each sequence's next token on the device."""

import collections
import math
from typing import NamedTuple

import numpy as np

import nkern as nk
from nkern.core.dtypes import FLOAT16, FLOAT32
from nkern.core.strides import ceil_power
from nkern.models import checks, moves
from nkern.models.network import Network


class Options(NamedTuple):
    temperature: float
    top_p: float
    seed: int | None
    top_k: int | None
    min_p: float
    presence_penalty: float
    frequency_penalty: float

    def checked(self, spelled: dict[str, str]) -> "Options":
        """`spelled` has the subject of each field's error."""
        return Options(
            checks.number(spelled["temperature"], self.temperature),
            checks.number(spelled["top_p"], self.top_p, 1),
            None if self.seed is None else checks.count(spelled["seed"], self.seed),
            None if self.top_k is None else checks.count(spelled["top_k"], self.top_k, 1),
            checks.number(spelled["min_p"], self.min_p, 1),
            checks.number(spelled["presence_penalty"], self.presence_penalty, least=-math.inf),
            checks.number(spelled["frequency_penalty"], self.frequency_penalty, least=-math.inf),
        )


class Sampler:
    """Draws for `count` sequences. It runs on a graph's spare rows too, so that it meets no other shapes."""

    def __init__(self, op: str, count: int, options: Options, network: Network) -> None:
        self._op, self._options, self._dtype, device = op, options, network.dtype, network.device
        # With a generator each, what a sequence draws does not depend on how many others there are.
        self._generators = np.random.default_rng(options.seed).spawn(count)
        is_penalised = options.presence_penalty or options.frequency_penalty
        self._penalties = _Penalties(count, options, network) if is_penalised else None
        # Rows that start on 16 bytes take the same kernels whatever the count.
        self._uniform = nk.zeros(max(ceil_power(count), 4), device=device)
        # The tokens, and the sums of their logits, which are finite only if every logit is: one download fetches both.
        self._results = nk.zeros((2, len(self._uniform)), dtype="int32", device=device)
        self._tokens, sums = self._results[0], self._results[1]
        self._sums = nk.Array._over(sums._layout._replace(dtype=FLOAT32), sums._address, sums._owner)

    def draw(self, logits: nk.Array, sequences: list[int]) -> list[int]:
        if self._options.temperature:
            numbers = [self._generators[each].random(dtype=np.float32) for each in sequences]
            moves.upload(np.array(numbers, np.float32), self._uniform)
        self._launch(logits, sequences)
        tokens, sums = nk.to_numpy(self._results)[:, : len(sequences)]
        if not (finite := np.isfinite(sums.view(np.float32))).all():
            raise self._not_finite(sequences[finite.argmin()])
        if self._penalties:
            self._penalties.count(sequences, tokens.tolist(), len(logits))
        return tokens.tolist()

    def rehearse(self, logits: nk.Array) -> None:
        """Compile what `draw` needs for logits of this shape."""
        self._launch(logits, [])
        if self._penalties:
            self._penalties.count([], [], len(logits))

    def _launch(self, logits: nk.Array, sequences: list[int]) -> None:
        rows, options = len(logits), self._options
        nk.sum(logits, axis=1, out=self._sums[:rows])
        if self._penalties:
            self._penalties.add_to(logits, sequences)
        nk.sample(
            logits, self._uniform[:rows], temperature=options.temperature, top_p=options.top_p, top_k=options.top_k,
            min_p=options.min_p, out=self._tokens[:rows],
        )  # fmt: skip

    def _not_finite(self, sequence: int) -> FloatingPointError:
        cause = "a weight in the checkpoint is NaN or infinite"
        if self._dtype == FLOAT16:
            cause = f"float16 overflowed: load the model with dtype bfloat16 or float32. If that fails too, {cause}"
        return FloatingPointError(f"{self._op}: the logits of prompt {sequence} are NaN or infinite. Probably {cause}")


class _Penalties:
    """What each penalty adds to each sequence's logits. One more row takes the writes of a graph's spare rows."""

    def __init__(self, count: int, options: Options, network: Network) -> None:
        self._options, self._device, self._spare = options, network.device, count
        self._tables = [nk.zeros((count + 1, network.vocabulary), device=network.device) for _ in range(2)]
        self._times: collections.Counter[tuple[int, int]] = collections.Counter()

    def add_to(self, logits: nk.Array, sequences: list[int]) -> None:
        rows = self._placed(sequences, self._spare, len(logits))
        for table in self._tables:
            nk.add(logits, nk.take(table, rows), out=logits)

    def count(self, sequences: list[int], tokens: list[int], rows: int) -> None:
        """`append_kv` is the op that scatters: a sequence's row is its one page, and a token is a length."""
        self._times.update(pairs := list(zip(sequences, tokens)))
        times = np.pad(np.array([self._times[pair] for pair in pairs], np.float32), (0, rows - len(pairs)))
        terms = (times > 0) * -self._options.presence_penalty, times * -self._options.frequency_penalty
        k, v = (nk.asarray(term.astype(np.float32).reshape(-1, 1, 1, 1), device=self._device) for term in terms)
        k_pages, v_pages = (table[..., None, None] for table in self._tables)
        page_table = self._placed(sequences, self._spare, rows)[:, None]
        nk.append_kv(k, v, k_pages, v_pages, page_table, self._placed(tokens, 0, rows))

    def _placed(self, indices: list[int], padding: int, rows: int) -> nk.Array:
        return nk.asarray(np.array(indices + [padding] * (rows - len(indices)), np.int32), device=self._device)
