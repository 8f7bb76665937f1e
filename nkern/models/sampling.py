"""Drawing each sequence's next token on the device."""

import collections
import math
from typing import NamedTuple

import numpy as np

import nkern as nk
from nkern.core.dtypes import FLOAT16, FLOAT32
from nkern.core.strides import ceil_power
from nkern.dispatch.graph import Graph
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
        self._fetched = np.empty(self._results.shape, np.int32)
        self._fetched_tokens, self._fetched_sums = self._fetched[0], self._fetched[1].view(np.float32)
        self._graphs: dict[int, tuple[nk.Array, Graph]] = {}
        """By the identity of the logits that each draws from."""

    def draw(self, logits: nk.Array, sequences: list[int]) -> list[int]:
        if self._options.temperature:
            numbers = [self._generators[each].random(dtype=np.float32) for each in sequences]
            moves.upload(np.array(numbers, np.float32), self._uniform)
        if self._penalties:
            self._penalties.choose(sequences)
        self.recorded(logits).replay()
        moves.download(self._results, self._fetched)
        for sequence, total in zip(sequences, self._fetched_sums.tolist()):
            if not math.isfinite(total):
                raise self._not_finite(sequence)
        tokens = self._fetched_tokens.tolist()[: len(sequences)]
        if self._penalties:
            self._penalties.count(sequences, tokens)
        return tokens

    def recorded(self, logits: nk.Array) -> Graph:
        """A step leaves the processor's caches cold, and an op's Python then takes several times as long."""
        if id(logits) not in self._graphs:
            with nk.capture(logits.device) as graph:
                self.launch(logits)
            self._graphs[id(logits)] = logits, graph
        return self._graphs[id(logits)][1]

    def launch(self, logits: nk.Array) -> None:
        rows, options = len(logits), self._options
        tokens, sums = self._results[0, :rows], self._results[1, :rows]
        nk.sum(logits, axis=1, out=nk.Array._over(sums._layout._replace(dtype=FLOAT32), sums._address, sums._owner))
        if self._penalties:
            self._penalties.add_to(logits)
        nk.sample(
            logits, self._uniform[:rows], temperature=options.temperature, top_p=options.top_p, top_k=options.top_k,
            min_p=options.min_p, out=tokens,
        )  # fmt: skip

    def _not_finite(self, sequence: int) -> FloatingPointError:
        cause = "a weight in the checkpoint is NaN or infinite"
        if self._dtype == FLOAT16:
            cause = f"float16 overflowed: load the model with dtype bfloat16 or float32. If that fails too, {cause}"
        return FloatingPointError(f"{self._op}: the logits of prompt {sequence} are NaN or infinite. Probably {cause}")


class _Penalties:
    """What each penalty adds to each sequence's logits. One more row stands for a graph's spare rows."""

    def __init__(self, count: int, options: Options, network: Network) -> None:
        self._options, self._device, self._spare = options, network.device, count
        self._tables = [nk.zeros((count + 1, network.vocabulary), device=network.device) for _ in range(2)]
        self._rows = nk.zeros(ceil_power(count), dtype="int32", device=network.device)
        self._times: collections.Counter[tuple[int, int]] = collections.Counter()

    def choose(self, sequences: list[int]) -> None:
        moves.upload(self._padded(sequences, np.int32, self._spare), self._rows)

    def add_to(self, logits: nk.Array) -> None:
        for table in self._tables:
            nk.add(logits, nk.take(table, self._rows[: len(logits)]), out=logits)

    def count(self, sequences: list[int], tokens: list[int]) -> None:
        """`append_kv` is the op that scatters: a sequence's row is its one page, and a token is a length."""
        self._times.update(pairs := list(zip(sequences, tokens)))
        times = self._padded([self._times[pair] for pair in pairs], np.float32).reshape(-1, 1, 1, 1)
        terms = np.sign(times) * -self._options.presence_penalty, times * -self._options.frequency_penalty
        k, v, lengths = (nk.asarray(x, device=self._device) for x in (*terms, self._padded(tokens, np.int32)))
        k_pages, v_pages = (table[..., None, None] for table in self._tables)
        nk.append_kv(k, v, k_pages, v_pages, self._rows[:, None], lengths)

    def _padded(self, numbers: list[int], dtype: type, padding: int = 0) -> np.ndarray:
        return np.array(numbers + [padding] * (len(self._rows) - len(numbers)), dtype)
