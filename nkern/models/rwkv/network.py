"""From tokens to logits."""

import numpy as np

import nkern as nk
from nkern.models import moves, network
from nkern.models.rwkv.config import Config
from nkern.models.rwkv.layers import Batch, Layer
from nkern.models.rwkv.weights import norm
from nkern.models.weights import Weights

_NO_EXPONENT = -1e30  # Version 4's running maximum, before the first token.


class Network(network.Network):
    def __init__(self, weights: Weights, config: Config, group_norm_eps: float) -> None:
        super().__init__(weights, config.vocabulary, f"RWKV-{config.version}, {config.layers} layers of {config.width}")
        self.config = config
        # The largest tensors go first, while there is most room for the copy that reading one takes.
        self._embedding, self._head = weights.dense(["emb.weight"]), weights.dense(["head.weight"])
        self._first_norm, self._last_norm = norm(weights, "blocks.0.ln0"), norm(weights, "ln_out")
        blocks = [weights.under(f"blocks.{layer}") for layer in range(config.layers)]
        self._layers = [Layer(block, config, group_norm_eps) for block in blocks]
        self.starts = [_start(block, config) for block in blocks]

    def hidden(self, batch: Batch, rows: np.ndarray | None) -> nk.Array:
        stream = nk.layer_norm(nk.take(self._embedding, batch.tokens), *self._first_norm, out_dtype="float32")
        for layer, state in zip(self._layers, batch.states):
            layer.add_to(stream, state, batch)
        return moves.rows_of(stream, rows)

    def logits(self, stream: nk.Array, out: nk.Array | None = None) -> nk.Array:
        normed = nk.layer_norm(stream, *self._last_norm, out_dtype=self.dtype)
        return nk.linear(normed, self._head, out_dtype="float32", out=out)


def _start(block: Weights, config: Config) -> nk.Array:
    """A layer's row of a slot at the start of a text: its two token shifts, and then its memory."""
    memory = np.zeros(config.memory)
    if config.version == 4:
        memory[-1] = _NO_EXPONENT
    elif config.tuned:  # Files index a head's state [value, key].
        memory = block.host("att.time_state").reshape(memory.shape).swapaxes(1, 2)
    return block.put(np.concatenate([np.zeros(2 * config.width), memory.ravel()]))
