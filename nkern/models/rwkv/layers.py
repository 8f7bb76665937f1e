"""The layers of each version, on tokens that are packed as rows. The residual stream and the decays are float32."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import nkern as nk
from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.models.rwkv.config import Config
from nkern.models.rwkv.weights import Stack, mixes, norm, stack, transposed
from nkern.models.weights import Weights
from nkern.ops.recurrence import fused, token_shifts

_RANK_GRAIN = 8  # The fast products want rows that start on 16 bytes.


class LayerState(NamedTuple):
    """Each has an entry for every slot."""

    time_shift: nk.Array
    channel_shift: nk.Array
    memory: nk.Array


@dataclass
class Batch:
    """What goes with the residual stream from layer to layer."""

    tokens: nk.Array
    seqs: nk.Sequences
    states: list[LayerState]
    first_v: nk.Array | None = None


class TimeMix4:
    def __init__(self, weights: Weights, config: Config, eps: float) -> None:
        self._mixes, self._projections = mixes(weights, config, "rkv"), stack(weights, config.projections)
        self._log_decay = weights.put(-np.exp(weights.host("time_decay")))
        self._first = weights.put(weights.host("time_first"))

    def __call__(self, x: nk.Array, state: LayerState, batch: Batch) -> nk.Array:
        # Keys are exponents, for which 16 bits are too coarse.
        rkv = self._projections(token_shifts(x, self._mixes, state.time_shift, seqs=batch.seqs), FLOAT32)
        r, k, v, y = rkv[:, 0], rkv[:, 1], rkv[:, 2], nk.empty(rkv.shape[::2], dtype=x.dtype, device=x.device)
        return nk.time_mix_v4(r, k, v, self._log_decay, self._first, state.memory, seqs=batch.seqs, out=y)


class _Heads:
    """What versions 5 and 6 share."""

    def __init__(self, weights: Weights, config: Config, eps: float) -> None:
        self._eps, self._shape, self._norm = eps, (config.heads, config.head_size), norm(weights, "ln_x")
        # The order in which version 6 stores its mixes.
        self._projections = stack(weights, ["key", "value", "receptance"] + ["gate"] * config.gated)
        first = weights.host(config.first)
        self._first = self._by_head(weights, np.exp(first) if config.first == "time_first" else first)

    def _by_head(self, weights: Weights, values: np.ndarray) -> nk.Array:
        return weights.put(np.broadcast_to(values.reshape(self._shape[0], -1), self._shape))

    def _attend(self, shifted: nk.Array, log_decay: nk.Array, state: LayerState, batch: Batch) -> nk.Array:
        """`shifted` has the inputs of `k`, `v`, `r` and any gate."""
        projected, rows = self._projections(shifted, FLOAT32), shifted.shape[1]
        k, v, r = (projected[:, index].reshape(rows, *self._shape) for index in range(3))
        time_mix = nk.time_mix_v5 if log_decay.ndim == 2 else nk.time_mix_v6
        read = time_mix(r, k, v, log_decay, self._first, state.memory, seqs=batch.seqs).reshape(rows, -1)
        y = nk.empty(read.shape, dtype=shifted.dtype, device=read.device)
        normed = nk.group_norm(read, self._shape[0], *self._norm, self._eps, out=read if len(shifted) > 3 else y)
        return nk.silu_mul(projected[:, 3], normed, out=y) if len(shifted) > 3 else y


class TimeMix5(_Heads):
    def __init__(self, weights: Weights, config: Config, eps: float) -> None:
        super().__init__(weights, config, eps)
        self._mixes = mixes(weights, config, "kvrg" if config.gated else "kvr")
        self._log_decay = self._by_head(weights, -np.exp(weights.host("time_decay")))

    def __call__(self, x: nk.Array, state: LayerState, batch: Batch) -> nk.Array:
        shifted = token_shifts(x, self._mixes, state.time_shift, seqs=batch.seqs)
        return self._attend(shifted, self._log_decay, state, batch)


class TimeMix6(_Heads):
    def __init__(self, weights: Weights, config: Config, eps: float) -> None:
        super().__init__(weights, config, eps)
        self._mix, self._mixes = mixes(weights, config, "x")[0], mixes(weights, config, "wkvrg")[:, None]
        self._mix_down, self._mix_up = transposed(weights, "time_maa_w1"), Stack(transposed(weights, "time_maa_w2"))
        self._decay_down, self._decay_up = (transposed(weights, f"time_decay_w{end}") for end in "12")
        self._decay = weights.put(weights.host("time_decay"))

    def __call__(self, x: nk.Array, state: LayerState, batch: Batch) -> nk.Array:
        rows, seqs = len(x), batch.seqs
        hidden = nk.linear(nk.token_shift(x, self._mix, state.time_shift, seqs=seqs), self._mix_down, activation="tanh")
        changes = self._mix_up(hidden.reshape(rows, 5, -1).transpose(1, 0, 2), FLOAT32).transpose(1, 0, 2)
        shifted = token_shifts(x, nk.blend(self._mixes, changes, 1, -1), state.time_shift, seqs=seqs)
        hidden = nk.linear(shifted[0], self._decay_down, activation="tanh")
        log_decay = fused.negative_exp(nk.linear(hidden, self._decay_up, self._decay, out_dtype=FLOAT32))
        return self._attend(shifted[1:], log_decay.reshape(rows, *self._shape), state, batch)


class TimeMix7:
    def __init__(self, weights: Weights, config: Config, eps: float) -> None:
        self._eps, self._shape = eps, (config.heads, config.head_size)
        self._mixes, self._projections = mixes(weights, config, "rkvwag"), stack(weights, config.projections)

        # Padded to one rank, the four adapters share their launches. The first layer's for `v` stays zero.
        rank = ceil_div(max(config.ranks.values()), _RANK_GRAIN) * _RANK_GRAIN
        down = nk.zeros((4, rank, config.width), dtype=weights.dtype, device=weights.device)
        up = nk.zeros((4, config.inner, rank), dtype=weights.dtype, device=weights.device)
        for index, stem in enumerate("vwag"):
            if weights.has(f"{stem}1"):
                transposed(weights, f"{stem}1", down[index])
                transposed(weights, f"{stem}2", up[index])
        self._down, self._up = Stack(down), Stack(up)

        def by_head(*names: str) -> nk.Array:
            vectors = [weights.host(name) if weights.has(name) else np.zeros(config.inner) for name in names]
            return weights.put(np.reshape(vectors, (-1, *self._shape)))

        self._before, self._after = by_head("v0", "w0", "a0", "k_k", "k_a"), by_head("ln_x.weight", "ln_x.bias", "r_k")

    def __call__(self, x: nk.Array, state: LayerState, batch: Batch) -> nk.Array:
        rows, shifted = len(x), token_shifts(x, self._mixes, state.time_shift, seqs=batch.seqs)
        rkv = self._projections(shifted[:3], x.dtype).reshape(rows, 3, *self._shape)
        hidden = fused.v7_activations(self._down(shifted[2:], x.dtype))
        adapted = self._up(hidden.transpose(1, 0, 2), FLOAT32).reshape(rows, 4, *self._shape)
        if batch.first_v is None:
            batch.first_v = rkv[:, 2]
        kvab, log_decay = fused.v7_inputs(rkv, adapted, batch.first_v, self._before)
        r, (k, v, a, b) = rkv[:, 0], (kvab[:, index] for index in range(4))
        read = nk.empty(r.shape, device=x.device)  # Sums over a long memory may pass float16's range.
        nk.time_mix_v7(r, k, v, log_decay, a, b, state.memory, seqs=batch.seqs, out=read)
        return fused.v7_output(read, r, kvab, adapted[:, 3], self._after, self._eps).reshape(rows, -1)


class ChannelMix:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._key, self._value = weights.matrix("key.weight"), weights.matrix("value.weight")
        self._receptance = weights.matrix("receptance.weight") if weights.has("receptance.weight") else None
        self._mixes = mixes(weights, config, "k" if self._receptance is None else "kr")

    def add_to(self, stream: nk.Array, x: nk.Array, state: LayerState, batch: Batch) -> None:
        shifted = token_shifts(x, self._mixes, state.channel_shift, seqs=batch.seqs)
        hidden = nk.linear(shifted[0], self._key, activation="squared_relu")
        if self._receptance is None:
            nk.linear(hidden, self._value, residual=stream, out=stream)
        else:
            r = nk.linear(shifted[1], self._receptance, out_dtype=FLOAT32)
            nk.add(stream, nk.sigmoid_mul(r, nk.linear(hidden, self._value, out_dtype=FLOAT32)), out=stream)


class Layer:
    def __init__(self, weights: Weights, config: Config, eps: float) -> None:
        kind = (TimeMix4, TimeMix5, TimeMix6, TimeMix7)[config.version - 4]
        self._dtype, self._time_norm, self._channel_norm = weights.dtype, norm(weights, "ln1"), norm(weights, "ln2")
        self._time_mix, self._output = kind(weights.under("att"), config, eps), weights.matrix("att.output.weight")
        self._channel_mix = ChannelMix(weights.under("ffn"), config)

    def add_to(self, stream: nk.Array, state: LayerState, batch: Batch) -> None:
        read = self._time_mix(nk.layer_norm(stream, *self._time_norm, out_dtype=self._dtype), state, batch)
        nk.linear(read, self._output, residual=stream, out=stream)
        x = nk.layer_norm(stream, *self._channel_norm, out_dtype=self._dtype)
        self._channel_mix.add_to(stream, x, state, batch)
