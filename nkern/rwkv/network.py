"""From tokens to logits, for arguments that have been checked."""

import numpy as np

import nkern as nk
from nkern.core.strides import ceil_power
from nkern.rwkv.layers import Batch, Layer, LayerState
from nkern.rwkv.weights import Weights

CHUNK_TOKENS = 2048
"""The most tokens that go through the layers together, which bounds the memory that a prompt takes."""

_NO_EXPONENT = -1e30  # Version 4's running maximum, before the first token.


class Network:
    def __init__(self, weights: Weights, group_norm_eps: float) -> None:
        self.config, self.device, self.dtype = weights.config, weights.device, weights.dtype
        # The largest tensors go first, while there is most room for the copy that reading one takes.
        self._embedding, self._head = weights.dense("emb.weight"), weights.dense("head.weight")
        self._first_norm, self._last_norm = weights.norm("blocks.0.ln0"), weights.norm("ln_out")
        blocks = [weights.under(f"blocks.{layer}") for layer in range(self.config.layers)]
        self._layers = [Layer(block, group_norm_eps) for block in blocks]
        self.starts = [_start(block) for block in blocks]

    def hidden(self, tokens: nk.Array, seqs: nk.Sequences, states: list[LayerState]) -> nk.Array:
        """The residual stream after the last layer."""
        stream = nk.layer_norm(nk.take(self._embedding, tokens), *self._first_norm, out_dtype="float32")
        batch = Batch(seqs)
        for layer, state in zip(self._layers, states):
            layer.add_to(stream, state, batch)
        return stream

    def logits(self, stream: nk.Array, out: nk.Array | None = None) -> nk.Array:
        normed = nk.layer_norm(stream, *self._last_norm, out_dtype=self.dtype)
        return nk.linear(normed, self._head, out_dtype="float32", out=out)

    def read(self, prompts: list[np.ndarray], slots: list[int], states: list[LayerState], all_logits: bool) -> nk.Array:
        """Feed prompts of any lengths, laid end to end and cut into chunks."""
        tokens = np.concatenate([np.empty(0, np.int32), *prompts])
        bounds = np.cumsum([0, *map(len, prompts)])
        logits = nk.empty((len(tokens) if all_logits else len(prompts), self.config.vocabulary), device=self.device)
        for start in range(0, len(tokens), CHUNK_TOKENS):
            stop = min(start + CHUNK_TOKENS, len(tokens))
            lengths = np.diff(bounds.clip(start, stop))
            seqs = nk.Sequences(lengths[lengths > 0], np.compress(lengths > 0, slots))
            stream = self.hidden(self._placed(tokens[start:stop]), seqs, states)
            first, last = np.searchsorted(bounds[1:], [start, stop], "right")
            if all_logits:
                self.logits(stream, logits[start:stop])
            elif first < last:
                ends = bounds[1:][first:last] - 1 - start
                self.logits(nk.take(stream, self._placed(ends)), logits[first:last])
        return logits

    def _placed(self, indices: np.ndarray) -> nk.Array:
        return nk.asarray(indices.astype(np.int32), device=self.device)


def _start(block: Weights) -> nk.Array:
    """A layer's row of a slot at the start of a text: its two token shifts, and then its memory."""
    config = block.config
    memory = np.zeros(config.memory)
    if config.version == 4:
        memory[-1] = _NO_EXPONENT
    elif config.tuned:  # Files index a head's state [value, key].
        memory = block.host("att.time_state").reshape(memory.shape).swapaxes(1, 2)
    return block.put(np.concatenate([np.zeros(2 * config.width), memory.ravel()]))


class DecodeGraphs:
    """Feeds one token to each of some slots by replaying a graph.

    A graph also serves fewer sequences than it has rows, down to half as many, so a batch whose sequences finish one
    by one is recorded only a few times. The rows left over go to the state's last slot, which is nobody's.
    """

    def __init__(self, network: Network, states: list[LayerState]) -> None:
        self._network, self._states = network, states
        self._recordings: dict[int, _Recording] = {}

    def step(self, tokens: np.ndarray | nk.Array, slots: list[int]) -> nk.Array:
        """The logits, in memory that a later step overwrites."""
        count, size = len(slots), ceil_power(len(slots))
        if size not in self._recordings or self._recordings[size].rows < count:
            self._recordings.pop(size, None)
            self._recordings[size] = _Recording(self._network, self._states, count)
        return self._recordings[size].replay(tokens, slots)[:count]


class _Recording:
    def __init__(self, network: Network, states: list[LayerState], rows: int) -> None:
        self.rows, self._spare, self._slots = rows, len(states[0].memory) - 1, list(range(rows))
        self._tokens = nk.zeros(rows, dtype="int32", device=network.device)
        self._seqs = nk.Sequences(*self._packing(self._slots))
        with nk.capture(network.device) as self._graph:
            self._logits = network.logits(network.hidden(self._tokens, self._seqs, states))

    def replay(self, tokens: np.ndarray | nk.Array, slots: list[int]) -> nk.Array:
        if slots != self._slots:
            self._slots = []  # An interrupted update must not pass for the old slots.
            self._seqs.update(*self._packing(slots))
            self._slots = list(slots)
        nk.copy(tokens, out=self._tokens[: len(tokens)])
        self._graph.replay()
        return self._logits

    def _packing(self, slots: list[int]) -> tuple[list[int], list[int]]:
        """Always `rows` sequences. With rows left over, one has them all and the others are empty."""
        left = self.rows - len(slots)
        idle = [self._spare, *sorted(set(range(self.rows)) - set(slots))][:left]
        return [1] * len(slots) + [left, *[0] * left][:left], slots + idle
