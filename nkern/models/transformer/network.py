"""From tokens to logits."""

from dataclasses import replace

import numpy as np

import nkern as nk
from nkern.core import registry
from nkern.core.dtypes import FLOAT32
from nkern.ir.formats import GGML
from nkern.models import network
from nkern.models.transformer.batch import Batch, Ropes
from nkern.models.transformer.config import DIVISORS, FULL, HEAD, Config
from nkern.models.transformer.layers import Layer, Norm
from nkern.models.weights import Weights


class Network(network.Network):
    chunk_tokens = 4096
    context: int

    def __init__(self, weights: Weights, config: Config) -> None:
        layers = len(config.kinds)
        super().__init__(weights, config.vocabulary, f"{config.family.name}, {layers} layers of {config.width}")
        self.config, self.context = config, config.context
        self.has_tensor_cores = registry.resolve(self.device).has_tensor_cores
        # Without those, narrow inputs would only have to be widened again.
        self._inputs = self.dtype if self.has_tensor_cores else FLOAT32
        # The largest tensors go first, while there is most room for the copy that reading one takes. Fewer than eight
        # bits would cost more accuracy in them than anywhere else.
        has_whole_blocks = config.width % GGML["q8_0"].block_size == 0
        tables = replace(weights, quantize="q8_0" if weights.quantize and has_whole_blocks else None)
        self._embedding = tables.matrix("model.embed_tokens.weight")
        self._head = self._embedding if config.tied else tables.matrix(HEAD)
        self._last_norm = Norm(weights, config, "model.norm")
        self._layers = [Layer(weights.under(f"model.layers.{i}"), config, i, self._inputs) for i in range(layers)]
        self._divisors = weights.host(DIVISORS) if config.has_divisors else None
        self._ropes: tuple[int, Ropes] = 0, {}

    def ropes(self, length: int) -> Ropes:
        """The tables of each kind of layer, for at least so many positions. A whole context's could take 100 MB."""
        if self._ropes[0] < length:
            config, found = self.config, {}
            for kind, scaling in config.ropes.items():
                divisors = self._divisors if kind == FULL else None
                found[kind] = nk.rope_tables(
                    length, config.head_size, scaling=scaling, divisors=divisors, device=self.device
                )
            self._ropes = length, found
        return self._ropes[1]

    def hidden(self, batch: Batch, rows: np.ndarray | None) -> nk.Array:
        stream = nk.empty((len(batch.tokens), self.config.width), device=self.device)
        nk.take(self._embedding, batch.tokens, out=stream)
        if self.config.family.scales_embedding:
            nk.mul(stream, self.config.width**0.5, out=stream)
        for layer in self._layers:
            stream = layer(stream, batch, rows if layer is self._layers[-1] else None)
        return stream

    def logits(self, stream: nk.Array, out: nk.Array | None = None) -> nk.Array:
        out = nk.linear(self._last_norm(stream, out_dtype=self._inputs), self._head, out_dtype=FLOAT32, out=out)
        if cap := self.config.softcap:
            nk.mul(nk.tanh(nk.mul(out, 1 / cap, out=out), out=out), cap, out=out)
        return out
